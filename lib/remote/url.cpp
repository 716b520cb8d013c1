#include "remote/url.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

bool is_letter_or_digit(char c) {
  return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

}  // namespace

bool is_url(std::string_view path) {
  path = trim(path);
  const std::size_t end = path.find("://");
  return end != std::string_view::npos && end > 0 &&
         std::ranges::all_of(path.substr(0, end), [](char c) { return is_letter_or_digit(c) || c == '+'; });
}

void require_local(std::string_view option, std::string_view path) {
  if (!is_url(path)) return;
  fail(Failure::usage,
       "--{} takes a local path, and only a checkpoint can be a URL. Copy to or from the server with another "
       "tool.",
       option);
}

Url Url::parse(std::string_view text) {
  text = trim(text);
  Url url;
  if (const std::size_t end = text.find("://"); end != std::string_view::npos) {
    url.scheme = lower(text.substr(0, end));
    text.remove_prefix(end + 3);
  }
  if (url.scheme != "s3" && url.scheme != "hf") {
    text = text.substr(0, text.find('#'));
    if (const std::size_t at = text.find('?'); at != std::string_view::npos) {
      url.query = text.substr(at + 1);
      text = text.substr(0, at);
    }
  }
  std::string_view authority = text.substr(0, text.find('/'));
  url.path = text.substr(authority.size());
  if (const std::size_t at = authority.rfind('@'); at != std::string_view::npos && url.scheme != "hf") {
    url.user = authority.substr(0, at);
    authority.remove_prefix(at + 1);
  }
  url.host = authority;
  return url;
}

std::string Url::origin() const {
  std::string name = lower(host);
  const std::string_view usual_port = scheme == "https" ? ":443" : ":80";
  if (name.ends_with(usual_port)) name.resize(name.size() - usual_port.size());
  return scheme + "://" + name;
}

std::string percent_encoded(std::string_view text, std::string_view kept) {
  constexpr std::string_view unreserved = "-._~";
  std::string encoded;
  for (const char c : text) {
    if (is_letter_or_digit(c) || unreserved.find(c) != std::string_view::npos ||
        kept.find(c) != std::string_view::npos) {
      encoded += c;
    } else {
      encoded += fmt::format("%{:02X}", static_cast<unsigned char>(c));
    }
  }
  return encoded;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (std::size_t i = 0; i < text.size(); ++i) {
    unsigned char code = 0;
    const char* digits = &text[i] + 1;
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           std::from_chars(digits, digits + 2, code, 16).ptr == digits + 2;
    decoded += is_escape ? static_cast<char>(code) : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

std::string without_trailing_slashes(std::string text) {
  while (text.ends_with('/')) text.pop_back();
  return text;
}

}  // namespace fst
