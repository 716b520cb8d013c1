#include "sys/needed_libraries.hpp"

#include <elf.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

[[noreturn]] void fail_not_library(const File& file) {
  fail(Failure::unavailable, "{} is not a whole 64-bit shared library", printable(file.path()));
}

template <class Record>
std::vector<Record> read_elf_records(const File& file, std::uint64_t offset, std::uint64_t count) {
  const std::uint64_t size = file.identity().size;
  if (offset > size || count > std::min(size - offset, MiB) / sizeof(Record)) fail_not_library(file);
  std::vector<Record> records(count);
  file.read(offset, std::as_writable_bytes(std::span(records)));
  return records;
}

std::string read_elf_name(const File& file, std::span<const Elf64_Phdr> segments, std::uint64_t address) {
  for (const Elf64_Phdr& segment : segments) {
    const std::uint64_t within = address - segment.p_vaddr;
    if (segment.p_type != PT_LOAD || within >= segment.p_filesz) continue;
    const auto text = read_elf_records<char>(file, segment.p_offset + within,
                                             std::min<std::uint64_t>(segment.p_filesz - within, PATH_MAX));
    return {text.begin(), std::ranges::find(text, '\0')};
  }
  fail_not_library(file);
}

}  // namespace

std::vector<std::string> needed_libraries(const std::string& path) {
  const File file = File::open(path, Failure::unavailable);
  const Elf64_Ehdr header = read_elf_records<Elf64_Ehdr>(file, 0, 1).front();
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64)
    fail_not_library(file);
  const auto segments = read_elf_records<Elf64_Phdr>(file, header.e_phoff, header.e_phnum);
  const auto dynamic = std::ranges::find(segments, Elf64_Word{PT_DYNAMIC}, &Elf64_Phdr::p_type);
  if (dynamic == segments.end()) fail_not_library(file);
  auto entries = read_elf_records<Elf64_Dyn>(file, dynamic->p_offset, dynamic->p_filesz / sizeof(Elf64_Dyn));
  entries.erase(std::ranges::find(entries, DT_NULL, &Elf64_Dyn::d_tag), entries.end());
  const auto strings = std::ranges::find(entries, DT_STRTAB, &Elf64_Dyn::d_tag);
  if (strings == entries.end()) fail_not_library(file);

  std::vector<std::string> names;
  for (const Elf64_Dyn& entry : entries) {
    if (entry.d_tag == DT_NEEDED)
      names.push_back(read_elf_name(file, segments, strings->d_un.d_ptr + entry.d_un.d_val));
  }
  return names;
}

}  // namespace fst
