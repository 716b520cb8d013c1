#include "checkpoint/index.hpp"

#include "checkpoint/file_name.hpp"
#include "checkpoint/index_filter.hpp"
#include "target.hpp"

void fst::test::fuzz(const std::string& input) {
  const Index index = parse_index(input, "fuzz");
  for (const std::string& file : index.files) {
    expect(!file.starts_with('/') && std::ranges::count(split(file, '/'), "..") == 0,
           "files stay in the folder");
    if (const auto weights = classify_name(file)) expect(!weights->variant.empty(), "a variant has a name");
  }
  for (const IndexEntry& entry : index.entries)
    expect(entry.file < index.files.size(), "an entry has a file");
  const IndexFilter filter(index, "fuzz");
}
