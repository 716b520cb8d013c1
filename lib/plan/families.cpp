// Which of the built-in rules a model gets.
#include <algorithm>

#include "plan/rules.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst::plan {
namespace {

struct BuiltinFile {
  std::string_view name;
  std::string_view text;
};

constexpr BuiltinFile builtin_files[] = {
#include "builtin_rules.inc"
};

struct Document {
  std::string_view name;
  Json json;

  [[nodiscard]] std::span<const Json> model_types() const {
    const Json* types = json.find("model_types");
    return types == nullptr ? std::span<const Json>() : types->items;
  }
};

std::vector<Document> documents_in(std::string_view folder) {
  std::vector<Document> documents;
  for (const auto& [path, text] : builtin_files) {
    const std::size_t start = path.rfind('/') + 1;
    if (path.substr(0, start) == folder)
      documents.push_back({path.substr(start), parse_json(text, path, Failure::usage)});
  }
  // A file for a few types has their particulars, which come before what they share with many.
  std::ranges::stable_sort(documents, {}, [](const Document& one) { return one.model_types().size(); });
  return documents;
}

/// One spelling for a model_type and for its classes: qwen3_vl_text and Qwen3VLForConditionalGeneration.
std::string family_key(std::string_view name) {
  std::string key = lower(name);
  std::erase_if(key, [](char character) { return character == '_' || character == '-'; });
  for (const std::string_view task : {"forcausallm", "forconditionalgeneration", "forsequenceclassification",
                                      "fortokenclassification", "lmheadmodel", "model", "text"}) {
    if (key.ends_with(task)) key.resize(key.size() - task.size());
  }
  return key;
}

/// The built-in model_type of the first name that has one; empty if none has.
std::string family_among(const std::vector<Document>& documents, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    const std::string key = family_key(name);
    for (const Document& document : documents) {
      for (const Json& type : document.model_types()) {
        if (family_key(type.text) == key) return type.text;
      }
    }
  }
  return "";
}

}  // namespace

void RuleSet::add_builtin(const ModelConfig& config) {
  const std::vector<Document> documents = documents_in(checked ? "" : "guess/");
  const std::string type = !family.empty()
                               ? family_among(documents, {family})
                               : (checked ? family_among(documents, config.family_names()) : config.type());
  if (!family.empty() && type.empty()) {
    fail(Failure::usage, "The rules name the family {}, which is not built in. docs/sharding.md lists those.",
         quote(family));
  }
  const auto add_named = [&](std::string_view name) {
    const auto found = std::ranges::find(documents, name, &Document::name);
    if (found != documents.end()) add(found->json, name, Origin::common);
  };
  add_named("towers.json");
  for (const Document& document : documents) {
    if (std::ranges::count(document.model_types(), type, &Json::text) == 0) continue;
    knows_family = true;
    if (document.name != "common.json") add(document.json, document.name, Origin::family);
  }
  add_named("common.json");
  add_named("sizes.json");
}

}  // namespace fst::plan
