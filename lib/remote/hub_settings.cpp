#include "remote/hub_settings.hpp"

#include <algorithm>
#include <filesystem>

#include "remote/url.hpp"
#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

namespace fs = std::filesystem;

/// As Python's expanduser and expandvars do: a variable that is unset stays as it is written.
std::string expanded(std::string path) {
  if (path == "~" || path.starts_with("~/")) path.replace(0, 1, environment("HOME").value_or("~"));
  for (std::size_t at = 0; (at = path.find('$', at)) != std::string::npos;) {
    const bool braced = path.compare(at, 2, "${") == 0;
    const std::size_t begin = at + (braced ? 2 : 1);
    const std::size_t end =
        std::min(lower(path).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_", begin), path.size());
    const std::optional<std::string> value = environment(path.substr(begin, end - begin).c_str());
    const bool is_replaced = value && (!braced || path[end] == '}');
    if (is_replaced) path.replace(at, end + (braced ? 1 : 0) - at, *value);
    at += is_replaced ? value->size() : 1;
  }
  return path;
}

fs::path hub_home() {
  const fs::path user_cache = environment("XDG_CACHE_HOME").value_or("~/.cache");
  return environment("HF_HOME").value_or(user_cache / "huggingface");
}

bool is_switched_on(const char* variable) {
  const std::string value = lower(trim(environment(variable).value_or("")));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

}  // namespace

std::string hub_cache_root() {
  return expanded(environment("HF_HUB_CACHE")
                      .value_or(environment("HUGGINGFACE_HUB_CACHE").value_or(hub_home() / "hub")));
}

std::string hub_endpoint() {
  std::string endpoint(trim(environment("HF_ENDPOINT").value_or("https://huggingface.co")));
  if (!Url::parse(endpoint).is_web())
    fail(Failure::usage, "HF_ENDPOINT is no URL. Let it start with https:// or http://, or unset it.");
  return without_trailing_slashes(endpoint);
}

std::optional<std::string> hub_token() {
  if (is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return std::nullopt;
  std::string text = environment("HF_TOKEN").value_or(environment("HUGGING_FACE_HUB_TOKEN").value_or(""));
  const std::string path = expanded(environment("HF_TOKEN_PATH").value_or(hub_home() / "token"));
  if (std::error_code ignored; trim(text).empty() && fs::exists(path, ignored))
    text = read_text_file(path, 64 * KiB, Failure::usage);
  std::erase_if(text, [](char c) { return c <= ' '; });
  return text.empty() ? std::nullopt : std::optional(text);
}

bool is_hub_offline() { return is_switched_on("HF_HUB_OFFLINE") || is_switched_on("TRANSFORMERS_OFFLINE"); }

}  // namespace fst
