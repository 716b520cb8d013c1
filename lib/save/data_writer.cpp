#include "save/data_writer.hpp"

#include <algorithm>

namespace fst {
namespace {

class PlainWriter final : public DataWriter {
 public:
  PlainWriter(const SavedSet& set, const std::filesystem::path& folder) : set_(set), files_(set, folder) {
    for (std::uint32_t file = 0; file < set.saved_files().size(); ++file)
      std::filesystem::resize_file(files_.open(file)->path(), set.saved_files()[file].plain_bytes());
  }

  void write(std::uint32_t file, const Extent& target, const std::byte* rows) override {
    const std::uint64_t start = set_.saved_files()[file].data_offset + target.offset;
    const std::shared_ptr<const File> opened = files_.open(file);
    for (std::uint64_t row = 0; row < target.rows; ++row)
      opened->write(start + (row * target.pitch), {rows + (row * target.row_bytes), target.row_bytes});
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
