#include "io/file_tree.hpp"

namespace fst {

std::string FileTree::read_text(const std::string& path, std::uint64_t limit_bytes) const {
  const std::unique_ptr<FileHandle> file = source().open(path);
  const auto read = [&](std::uint64_t offset, std::span<std::byte> into) { file->read(offset, into); };
  return read_text_through(read, file->identity().size, path, limit_bytes, Failure::checkpoint);
}

Json FileTree::read_json(const std::string& path, std::uint64_t limit_bytes) const {
  return parse_json(read_text(path, limit_bytes), path, Failure::checkpoint);
}

}  // namespace fst
