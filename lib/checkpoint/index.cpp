#include "checkpoint/index.hpp"

#include <simdjson.h>

#include <filesystem>
#include <map>
#include <new>
#include <unordered_map>
#include <utility>

#include "checkpoint/impostor.hpp"
#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/json.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// simdjson's own tree, as a Json would allocate twice for every tensor while the load waits.
std::shared_ptr<simdjson::dom::document> parse_index_json(const std::string& text, const std::string& path) {
  auto document = std::make_shared<simdjson::dom::document>();
  simdjson::dom::parser parser;
  simdjson::error_code error = parser.allocate(text.size(), json_depth_limit + 1);
  if (error == simdjson::SUCCESS) error = parser.parse_into_document(*document, text).error();
  if (error == simdjson::SUCCESS) return document;
  if (error == simdjson::MEMALLOC) throw std::bad_alloc();
  if (!trim(text).starts_with('{')) refuse_impostor(path, text);
  parse_json(text, path, Failure::checkpoint);  // for its message, which has the line
  fail(
      Failure::checkpoint,
      "{} is not valid JSON: it has NaN, Infinity or a number beyond 64 bits. Mend it, or download it again.",
      printable(path));
}

}  // namespace

std::string path_within_folder(std::string_view name, std::string_view origin) {
  std::string normal = std::filesystem::path(name).lexically_normal();
  const auto refuse = [&](std::string_view cause) {
    fail(Failure::checkpoint, "{} names the file {}, which {}. Mend it, or download it again.",
         printable(origin), quote(name), cause);
  };
  if (normal.starts_with('/') || normal == ".." || normal.starts_with("../")) {
    refuse("is outside the model's folder");
  }
  if (normal.empty() || normal == "." || name.find('\0') != std::string_view::npos) refuse("is no file name");
  if (normal.starts_with('.') || normal.find("/.") != std::string::npos) refuse("is hidden");
  return normal;
}

Index parse_index(const std::string& text, const std::string& path) {
  const auto document = parse_index_json(text, path);
  const simdjson::dom::element root = document->root();
  simdjson::dom::object weight_map;
  if (root.at_key_case_insensitive("weight_map").get(weight_map) != simdjson::SUCCESS ||
      weight_map.size() == 0) {
    fail(Failure::checkpoint,
         "{} is not a safetensors index: it has no weight_map that lists tensors. Give the model's folder or "
         "its .safetensors files, or download the index again.",
         printable(path));
  }

  Index index{.storage = document};
  index.entries.reserve(weight_map.size());
  std::unordered_map<std::string_view, std::uint32_t> spellings;
  std::multimap<std::string, std::uint32_t> spellings_by_file;
  auto spelling = spellings.end();
  for (const auto [name, value] : weight_map) {
    std::string_view file;
    if (value.get(file) != simdjson::SUCCESS) {
      fail(Failure::checkpoint,
           "{}: the entry of tensor {} is not a file name. Mend it, or download it again.", printable(path),
           quote(name));
    }
    if (spelling == spellings.end() || spelling->first != file)
      spelling = spellings.try_emplace(file, spellings.size()).first;
    if (spellings.size() > spellings_by_file.size())
      spellings_by_file.emplace(path_within_folder(file, path), spelling->second);
    index.entries.push_back({name, spelling->second});
  }

  std::vector<std::uint32_t> file_of_spelling(spellings.size());
  for (const auto& [file, number] : spellings_by_file) {
    if (index.files.empty() || index.files.back() != file) index.files.push_back(file);
    file_of_spelling[number] = index.files.size() - 1;
  }
  for (IndexEntry& entry : index.entries) entry.file = file_of_spelling[entry.file];

  const auto total_size = root.at_key_case_insensitive("metadata").at_key_case_insensitive("total_size");
  if (std::uint64_t bytes = 0; total_size.get(bytes) == simdjson::SUCCESS) index.total_size = bytes;
  return index;
}

Index read_index(const FileTree& tree, const std::string& path) {
  return parse_index(tree.read_text(path, index_limit_bytes), path);
}

}  // namespace fst
