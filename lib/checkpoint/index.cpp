#include "checkpoint/index.hpp"

#include <filesystem>
#include <map>
#include <unordered_map>
#include <utility>

#include "checkpoint/impostor.hpp"
#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/json.hpp"
#include "sys/text.hpp"

namespace fst {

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

Index parse_index(std::string text, const std::string& path) {
  if (!trim(text).starts_with('{')) refuse_impostor(path, text);
  Json root = parse_json(std::move(text), path, Failure::checkpoint);
  const Json* weight_map = root.find("weight_map");
  if (weight_map == nullptr || !weight_map->is(Json::Type::object) || weight_map->items.empty()) {
    fail(Failure::checkpoint,
         "{} is not a safetensors index: it has no weight_map that lists tensors. Download it again, or give "
         "the .safetensors files themselves.",
         printable(path));
  }
  std::vector<Json>& members = root.items[weight_map - root.items.data()].items;

  Index index;
  index.entries.reserve(members.size());
  std::unordered_map<std::string_view, std::uint32_t> spellings;
  std::multimap<std::string, std::uint32_t> spellings_by_file;
  for (Json& member : members) {
    if (!member.is(Json::Type::string)) {
      fail(Failure::checkpoint,
           "{}: the entry of tensor {} is not a file name. Mend it, or download it again.", printable(path),
           quote(member.key));
    }
    const auto [spelling, is_new] = spellings.try_emplace(member.text, spellings.size());
    if (is_new) spellings_by_file.emplace(path_within_folder(member.text, path), spelling->second);
    index.entries.push_back({std::move(member.key), spelling->second});
  }

  std::vector<std::uint32_t> file_of_spelling(spellings.size());
  for (const auto& [file, spelling] : spellings_by_file) {
    if (index.files.empty() || index.files.back() != file) index.files.push_back(file);
    file_of_spelling[spelling] = index.files.size() - 1;
  }
  for (IndexEntry& entry : index.entries) entry.file = file_of_spelling[entry.file];

  const Json* metadata = root.find("metadata");
  if (const Json* total = metadata != nullptr ? metadata->find("total_size") : nullptr) {
    index.total_size = total->as_unsigned();
  }
  return index;
}

Index read_index(const std::string& path) {
  return parse_index(read_text_file(path, index_limit_bytes, Failure::checkpoint), path);
}

}  // namespace fst
