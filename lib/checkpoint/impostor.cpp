#include "checkpoint/impostor.hpp"

#include <array>
#include <string>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

using namespace std::string_view_literals;

struct Impostor {
  std::string_view signature;
  std::string_view what;
  std::string_view remedy;
};

constexpr std::string_view convert_remedy = "Get the model's .safetensors files, or convert it.";
constexpr std::string_view login_remedy = "Check the address and your access token, then download it again.";
constexpr std::string_view pickle = "a Python pickle, such as an old PyTorch checkpoint";

constexpr auto binary_impostors = std::to_array<Impostor>({
    {"PK\x03\x04", "a zip archive, such as a PyTorch .bin or .pt checkpoint", convert_remedy},
    {"\x80\x02", pickle, convert_remedy},
    {"\x80\x03", pickle, convert_remedy},
    {"\x80\x04", pickle, convert_remedy},
    {"\x80\x05", pickle, convert_remedy},
    {"GGUF", "a GGUF file", convert_remedy},
    {"\x89HDF", "an HDF5 file", convert_remedy},
    {"\x1f\x8b\x08", "compressed with gzip", "Unpack it first."},
    {"\0\x05\x16\x07"sv, "a macOS sidecar (AppleDouble)", "Use the file whose name lacks the leading '._'."},
    {"\0\0\0\0\0\0\0\0"sv, "zero-filled at its start, as an interrupted download leaves it",
     "Download it again."},
});

constexpr auto text_impostors = std::to_array<Impostor>({
    {"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` in its repository."},
    {"# xet version", "a Xet pointer", "Download the file that it stands for."},
    {"<!doctype", "a saved HTML page", login_remedy},
    {"<html", "a saved HTML page", login_remedy},
    {"<?xml", "a saved XML error page", login_remedy},
    {"{", "JSON text, such as a saved error page", login_remedy},
});

/// A header's length has zero bytes in it, and text has none.
bool looks_like_text(std::string_view start) {
  return start.substr(0, 8).find('\0') == std::string_view::npos;
}

}  // namespace

void refuse_impostor(std::string_view path, std::string_view start) {
  // A damaged safetensors file whose length happens to spell a signature.
  const bool has_header_start = start.size() > 8 && start.substr(4, 5) == "\0\0\0\0{"sv;
  for (const auto& [signature, what, remedy] : binary_impostors) {
    if (has_header_start || !start.starts_with(signature)) continue;
    fail(Failure::checkpoint, "{} is not a safetensors file: it is {}. {}", printable(path), what, remedy);
  }
  if (!looks_like_text(start)) return;
  if (start.starts_with("\xef\xbb\xbf")) start.remove_prefix(3);
  const std::string_view text = trim(start).substr(0, 160);
  for (const auto& [signature, what, remedy] : text_impostors) {
    if (!lower(text).starts_with(signature)) continue;
    fail(Failure::checkpoint, "{} is not a safetensors file: it is {}{}. {}", printable(path), what,
         signature == "{" ? fmt::format(" ({})", quote(text)) : "", remedy);
  }
}

}  // namespace fst
