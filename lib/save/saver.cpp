#include "save/saver.hpp"

#include <algorithm>
#include <atomic>
#include <filesystem>

#include "checkpoint/listing.hpp"
#include "ops/crc.hpp"
#include "save/file_mark.hpp"
#include "save/model_files.hpp"
#include "save/packed_writer.hpp"
#include "save/saved_set.hpp"
#include "save/staging.hpp"
#include "save/target_folder.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {

namespace fs = std::filesystem;

namespace {

/// Runs `work`, and words the errors of its file system calls.
template <class Work>
auto saving_to(const std::string& folder, const Work& work) {
  try {
    return work();
  } catch (const fs::filesystem_error& error) {
    fail(Failure::system,
         "cannot save to {}: {}: {}. Check its permissions and free space, or choose another folder.",
         printable(folder), printable(error.path1().string()), error.code().message());
  }
}

class FolderSaver final : public Saver {
 public:
  FolderSaver(const Catalog& catalog, const Layout& layout, const Options& options, std::uint64_t part_bytes)
      : layout_(layout),
        options_(options),
        convention_(convention_of(catalog, layout, options)),
        set_(catalog, layout, options, convention_.is_one_file() ? UINT64_MAX : part_bytes),
        linear_crcs_(layout.outputs.size()) {
    if (convention_.is_one_file() && set_.saved_files().size() > 1) {
      convention_.contents = Convention::Contents::unreadable;
      convention_.reason = fmt::format("its tensors are too many for the one file {}", convention_.entry);
    }
    diagnostics_.append(set_.diagnostics());
    warn_unless_it_opens(convention_, diagnostics_);
    model_files_ = choose_model_files(catalog, layout, options, convention_, set_, diagnostics_);
    target_.emplace(catalog, layout, options, convention_, set_, model_files_.files);
    lock_.emplace(target_->path(), layout.has_all_ranks() ? std::nullopt : std::optional(layout.ranks.at(0)));
    target_->changes();
    // An exchange links every file in the folder, which would make the input look changed to its readers.
    may_exchange_ = !target_->holds_input(catalog);
    staging_.emplace(*lock_);
    check_free_space();
    writer_ = options.pack
                  ? make_packed_writer(set_, layout, staging_->files(), {.only_rectangles = options.stream})
                  : make_plain_writer(set_, staging_->files());
  }

  void write(const OutputRows& rows) override {
    if (rows.rows == 0 || rows.row_bytes == 0) return;
    const Output& output = layout_.outputs.at(rows.output);
    const std::uint64_t end = rows.offset + ((rows.rows - 1) * rows.pitch) + rows.row_bytes;
    if (end > output.bytes) {
      fail(Failure::integrity,
           "tensor {} has {} bytes, but was given some up to byte {}. This is a bug in fst.",
           quote(output.name), output.bytes, end);
    }
    const SavedPlace place = set_.place_of(rows.output);
    Extent target{place.offset + rows.offset, rows.rows, rows.row_bytes, rows.pitch};
    if (target.contiguous()) target = {target.offset, 1, target.bytes(), target.bytes()};
    saving_to(options_.save, [&] { writer_->write(place.saved_file, target, rows.data); });
    linear_crcs_[rows.output] ^= crc_term({.data = rows.data,
                                           .rows = rows.rows,
                                           .row_bytes = rows.row_bytes,
                                           .pitch = rows.row_bytes,
                                           .message_pitch = rows.rows > 1 ? rows.pitch : rows.row_bytes,
                                           .bytes_after = output.bytes - end});
  }

  std::string commit(std::span<const Tensor> tensors) override {
    const std::vector<std::uint32_t> crcs = checked_crcs(tensors);
    saving_to(options_.save, [&] {
      lock_->lock_inside();
      std::vector<std::string> names = finish_staging(crcs);
      // Asked again, since a long save gives a folder time to change.
      const TargetFolder::Changes changes = target_->changes();
      for (const std::string& name : changes.not_replaced) fs::remove(staging_->files() / name);
      std::erase_if(names, [&](const std::string& name) {
        return std::ranges::binary_search(changes.not_replaced, name);
      });
      staging_->publish(names, changes.obsolete, may_exchange_);
      // Some releases of sentence-transformers look on the hub for a module whose folder is missing.
      std::error_code in_the_way;
      for (const std::string& name : model_files_.empty_folders)
        fs::create_directory(target_->path() / name, in_the_way);
      staging_.reset();
      lock_.reset();
      warn_of_kept_files(changes);
    });
    const std::string ranks = layout_.has_all_ranks()
                                  ? format_count(layout_.tp, "rank")
                                  : fmt::format("rank {} of {}", layout_.ranks[0], layout_.tp);
    const std::string packed =
        options_.pack
            ? fmt::format(", packed to {:.1f}% of {}",
                          100.0 * static_cast<double>(saved_bytes_) / static_cast<double>(set_.plain_bytes()),
                          format_bytes(set_.plain_bytes()))
            : "";
    return fmt::format("saved {} to {}: {} in {}{}", ranks, printable(options_.save),
                       format_bytes(saved_bytes_), format_count(set_.saved_files().size(), "file"), packed);
  }

  [[nodiscard]] const Diagnostics& diagnostics() const override { return diagnostics_; }

 private:
  void warn_of_kept_files(const TargetFolder::Changes& changes) {
    if (!changes.leftovers.empty()) {
      diagnostics_.warn("files-kept",
                        fmt::format("{} still holds {}, which this save didn't write. Remove what doesn't "
                                    "belong to this model, since a library may read it.",
                                    printable(options_.save), list_names(changes.leftovers)));
    }
    if (!changes.not_replaced.empty()) {
      diagnostics_.warn("files-not-replaced",
                        fmt::format("{} keeps its own {}. Copy the source's if you want those instead.",
                                    printable(options_.save), list_names(changes.not_replaced)));
    }
  }

  void check_free_space() const {
    std::uint64_t needed = options_.pack ? least_packed_bytes(set_.plain_bytes()) : set_.plain_bytes();
    for (const ModelFile& file : model_files_.files) needed += file.bytes();
    const fs::space_info space = fs::space(staging_->files());
    if (space.capacity != 0 && space.available < needed) {  // some FUSE mounts give no figures
      fail(
          Failure::system,
          "cannot save to {}: it takes {}{}, and the disk has {} of free space. Free some, or choose another "
          "folder.",
          printable(options_.save), options_.pack ? "at least " : "", format_bytes(needed),
          format_bytes(space.available));
    }
  }

  [[nodiscard]] File open_staged(const std::string& name) const {
    return File::open_for_writing(staging_->files() / name);
  }

  /// Makes all files complete and durable, and gives their names in the order in which they are to arrive.
  std::vector<std::string> finish_staging(std::span<const std::uint32_t> crcs) {
    std::vector<std::string> names;
    for (const ModelFile& model_file : model_files_.files) {
      if (model_file.is_at(target_->path() / model_file.name)) continue;
      fs::create_directories((staging_->files() / model_file.name).parent_path());
      const File file = open_staged(model_file.name);
      model_file.write_to(file);
      mark_as_saved(file, model_file.name);
      file.sync();
      names.push_back(model_file.name);
    }
    // Backwards, since no reader takes a folder for complete without the first part of its first rank.
    for (std::uint32_t file = set_.saved_files().size(); file-- > 0;) {
      const SavedFile& saved_file = set_.saved_files()[file];
      saved_bytes_ += writer_->finish(file, set_.header(saved_file, crcs), linear_crc_of(saved_file));
      names.push_back(saved_file.file_name());
    }
    writer_.reset();
    if (convention_.has_second_name()) {
      const std::string second(convention_.entry);
      std::error_code no_links;
      fs::create_hard_link(staging_->files() / names.back(), staging_->files() / second, no_links);
      if (no_links) {
        fs::copy_file(staging_->files() / names.back(), staging_->files() / second);
        open_staged(second).sync();
      }
      names.insert(names.end() - 1, second);
    }
    return names;
  }

  [[nodiscard]] std::uint32_t linear_crc_of(const SavedFile& saved_file) const {
    std::uint32_t linear = 0;
    for (const std::uint32_t output : saved_file.outputs)
      linear = crc_shift(crc_powers(), linear, layout_.outputs[output].bytes) ^ linear_crcs_[output];
    return linear;
  }

  [[nodiscard]] std::vector<std::uint32_t> checked_crcs(std::span<const Tensor> tensors) const {
    std::vector<std::uint32_t> crcs;
    for (const Output& output : layout_.outputs) {
      const std::optional<std::uint32_t> loaded = tensors[crcs.size()].crc32;
      const std::uint32_t written = crc_finish(linear_crcs_[crcs.size()], output.bytes);
      if (loaded && *loaded != written) {
        fail(Failure::integrity,
             "tensor {} of rank {} was loaded with checksum {:08x}, but reached the disk with {:08x}. "
             "Nothing was saved to {}. Try again, and test the memory and the device if it recurs.",
             quote(output.name), output.rank, *loaded, written, printable(options_.save));
      }
      crcs.push_back(written);
    }
    return crcs;
  }

  const Layout& layout_;
  const Options& options_;
  Convention convention_;
  Diagnostics diagnostics_;
  SavedSet set_;
  ModelFiles model_files_;
  std::vector<std::atomic<std::uint32_t>> linear_crcs_;  ///< by output
  std::optional<TargetFolder> target_;
  bool may_exchange_ = true;
  std::optional<FolderLock> lock_;
  std::optional<Staging> staging_;
  std::unique_ptr<DataWriter> writer_;
  std::uint64_t saved_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Saver> make_saver(const Catalog& catalog, const Layout& layout, const Options& options,
                                  std::uint64_t part_bytes) {
  return saving_to(options.save,
                   [&] { return std::make_unique<FolderSaver>(catalog, layout, options, part_bytes); });
}

}  // namespace fst
