#include "save/data_writer.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <vector>

#include "io/mount.hpp"

namespace fst {
namespace {

/// Unaligned writes would leave small pages in the page cache, from which a GPU reads in place at half the
/// speed. Faulting on the hole first gives them a huge one to fill. Only speed depends on this.
void cache_as_huge_page(const File& file, std::uint64_t offset) {
  void* page =
      mmap(nullptr, huge_page_bytes, PROT_READ, MAP_SHARED, file.descriptor(), static_cast<off_t>(offset));
  if (page == MAP_FAILED) return;
  // MADV_RANDOM keeps the kernel from reading further ahead.
  for (const int advice : {MADV_HUGEPAGE, MADV_RANDOM, MADV_POPULATE_READ}) {
    if (madvise(page, huge_page_bytes, advice) != 0) break;
  }
  munmap(page, huge_page_bytes);
}

class PlainWriter final : public DataWriter {
 public:
  PlainWriter(const SavedSet& set, const std::filesystem::path& folder) : set_(set), files_(set, folder) {
    for (std::uint32_t file = 0; file < set.saved_files().size(); ++file) {
      const std::shared_ptr<const File> opened = files_.open(file);
      const std::uint64_t bytes = set.saved_files()[file].plain_bytes();
      std::filesystem::resize_file(opened->path(), bytes);
      huge_pages_.emplace_back(mount_of(*opened).kind == Mount::Kind::disk ? bytes / huge_page_bytes : 0);
    }
  }

  void write(std::uint32_t file, const Extent& target, const std::byte* rows) override {
    const std::uint64_t start = set_.saved_files()[file].data_offset + target.offset;
    const std::shared_ptr<const File> opened = files_.open(file);
    for (std::uint64_t row = 0; row < target.rows; ++row) {
      const std::uint64_t at = start + (row * target.pitch);
      const std::uint64_t end =
          std::min(divide_up(at + target.row_bytes, huge_page_bytes), huge_pages_[file].size());
      for (std::uint64_t page = at / huge_page_bytes; page < end; ++page)
        std::call_once(huge_pages_[file][page], cache_as_huge_page, *opened, page * huge_page_bytes);
      opened->write(at, {rows + (row * target.row_bytes), target.row_bytes});
    }
  }

  std::uint64_t finish(std::uint32_t file, std::string_view header, std::uint32_t /*data_crc*/) override {
    const std::shared_ptr<const File> opened = files_.open(file);
    opened->write(0, std::as_bytes(std::span(header)));
    opened->sync();
    return set_.saved_files()[file].plain_bytes();
  }

 private:
  const SavedSet& set_;
  OpenFiles files_;
  std::vector<std::vector<std::once_flag>> huge_pages_;  ///< by file
};

}  // namespace

std::shared_ptr<const File> OpenFiles::open(std::uint32_t file) {
  const std::lock_guard guard(mutex_);
  const auto found = std::ranges::find(opened_, file, &Opened::first);
  if (found != opened_.end()) return found->second;
  if (opened_.size() == most_) opened_.pop_front();
  auto opened =
      std::make_shared<const File>(File::open_for_writing(folder_ / set_.saved_files()[file].file_name()));
  return opened_.emplace_back(file, std::move(opened)).second;
}

std::unique_ptr<DataWriter> make_plain_writer(const SavedSet& set, const std::filesystem::path& folder) {
  return std::make_unique<PlainWriter>(set, folder);
}

}  // namespace fst
