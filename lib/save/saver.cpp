#include "save/saver.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <filesystem>
#include <mutex>
#include <ranges>

#include "checkpoint/file_name.hpp"
#include "ops/crc.hpp"
#include "save/model_files.hpp"
#include "save/saved_index.hpp"
#include "save/saved_set.hpp"
#include "save/staging.hpp"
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

bool same_file(const fs::path& a, const fs::path& b) {
  std::error_code missing;
  return fs::equivalent(a, b, missing);
}

fs::path resolve_target(const std::string& folder) {
  fs::path target = fs::weakly_canonical(fs::absolute(folder));
  if (!target.has_filename()) target = target.parent_path();
  if (fs::exists(fs::symlink_status(target)) && !fs::is_directory(target)) {
    fail(Failure::usage, "{} is not a folder. Give --save a folder, or a new name.", printable(folder));
  }
  return target;
}

class FolderSaver final : public Saver {
 public:
  FolderSaver(const Catalog& catalog, const Layout& layout, const Options& options, std::uint64_t part_bytes)
      : catalog_(catalog),
        layout_(layout),
        options_(options),
        target_(resolve_target(options.save)),
        set_(catalog, layout, options, part_bytes),
        model_files_(read_model_files(catalog, layout, options)),
        linear_crcs_(layout.outputs.size()) {
    if (layout.tp == 1 && !has_vllm_layout(catalog, layout))
      model_files_.push_back({.name = "model.safetensors.index.json", .contents = saved_index(layout, set_)});
    refuse_input_folder();
    files_to_replace();
    staging_.emplace(target_, layout_.has_all_ranks() ? std::nullopt : std::optional(layout.ranks.at(0)));
    check_free_space();
    for (const SavedFile& saved_file : set_.saved_files()) {
      fs::resize_file(open_staged(saved_file.file_name()).path(),
                      saved_file.data_offset + saved_file.data_bytes);
    }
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
    const std::uint64_t start = set_.saved_files()[place.saved_file].data_offset + place.offset + rows.offset;
    const std::shared_ptr<const File> file = opened(place.saved_file);
    const std::uint64_t run = rows.pitch == rows.row_bytes ? rows.rows : 1;
    for (std::uint64_t row = 0; row < rows.rows; row += run) {
      file->write(start + (row * rows.pitch), {rows.data + (row * rows.row_bytes), run * rows.row_bytes});
    }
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
      std::vector<std::string> names;
      for (const ModelFile& file : model_files_) {
        if (file.is_at(target_ / file.name)) continue;
        finish_staged(file.name, file.contents);
        names.push_back(file.name);
      }
      // Backwards, since no reader takes a folder for complete without the first part of its first rank.
      for (const SavedFile& saved_file : std::views::reverse(set_.saved_files())) {
        finish_staged(saved_file.file_name(), set_.header(saved_file, crcs));
        names.push_back(saved_file.file_name());
      }
      open_files_.clear();
      staging_->publish(names, files_to_replace());  // asked again: a long save gives a folder time to change
      staging_.reset();
    });
    const std::string ranks = layout_.has_all_ranks()
                                  ? format_count(layout_.tp, "rank")
                                  : fmt::format("rank {} of {}", layout_.ranks[0], layout_.tp);
    return fmt::format("saved {} to {}: {} in {}", ranks, printable(options_.save),
                       format_bytes(set_.total_bytes()), format_count(set_.saved_files().size(), "file"));
  }

  [[nodiscard]] const Diagnostics& diagnostics() const override { return diagnostics_; }

 private:
  using OpenedFile = std::pair<std::uint32_t, std::shared_ptr<const File>>;
  static constexpr std::size_t most_open_files = 16;

  [[noreturn]] void fail_over_input(const fs::path& input) const {
    fail(
        Failure::usage,
        "saving to {} would write over the input ({}), which not even --force allows. Choose another folder.",
        printable(options_.save), printable(input.string()));
  }

  void refuse_input_folder() const {
    for (const SourceFile& file : catalog_.files) {
      if (same_file(fs::absolute(file.path).parent_path(), target_) || Staging::holds(file.path)) {
        fail_over_input(file.path);
      }
    }
    if (same_file(catalog_.folder, target_)) fail_over_input(catalog_.folder);
  }

  void refuse_input_file(const fs::path& path) const {
    struct stat status{};
    if (::stat(path.c_str(), &status) != 0) return;
    for (const SourceFile& file : catalog_.files) {
      if (file.identity.device == status.st_dev && file.identity.inode == status.st_ino)
        fail_over_input(file.path);
    }
    for (const ModelFile& file : model_files_) {
      if (same_file(file.source, path)) fail_over_input(file.source);
    }
  }

  /// A folder's ordinary weights are loaded in preference to its ranks, and go with its config.
  void refuse_other_weights(const fs::path& path) const {
    const std::string name = path.filename();
    if (stage_part_in(name)) {
      fail(Failure::usage,
           "{} holds {}, of a pipeline that vLLM saved, and would not load with ranks beside it. Choose "
           "another "
           "folder.",
           printable(options_.save), quote(name));
    }
    const std::optional<WeightsName> weights = classify_name(name);
    if (name.starts_with('.') || !weights || weights->is_index || weights->variant != default_variant) return;
    refuse_input_file(path);
    fail(Failure::usage,
         "{} holds {}, which would be loaded in place of the saved ranks. Move it away, or choose another "
         "folder.",
         printable(options_.save), quote(name));
  }

  /// The files in the target that this save overwrites or makes stale. Throws unless they may go.
  std::vector<std::string> files_to_replace() const {  // NOLINT(*-use-nodiscard): also called for its checks
    std::vector<std::string> replaced;
    if (!fs::exists(target_)) return replaced;
    for (const auto& entry : fs::directory_iterator(target_)) {
      const std::string name = entry.path().filename();
      if (const std::optional<RankPart> place = rank_part_in(name)) {
        if (place->rank < layout_.tp && !std::ranges::binary_search(layout_.ranks, place->rank)) {
          // Another process's to write. With --force, it may yet replace what is there.
          if (options_.force || place->part != 0) continue;
          const std::optional<SaveMetadata> saved = peek_save_metadata(entry.path()).value_or(std::nullopt);
          if (saved && saved->set == set_.id()) continue;
        }
      } else {
        refuse_other_weights(entry.path());
        const auto file = std::ranges::find(model_files_, name, &ModelFile::name);
        if (file == model_files_.end() || file->is_at(entry.path())) continue;
      }
      refuse_input_file(entry.path());
      if (fs::is_directory(entry.symlink_status())) {
        fail(Failure::usage,
             "{} is a folder, where a file is to be saved. Move it, or choose another folder.",
             printable(entry.path().string()));
      }
      replaced.push_back(name);
    }
    if (!replaced.empty() && !options_.force) {
      std::ranges::sort(replaced);
      fail(Failure::usage,
           "{} already holds {}. Add --force to replace that output, or choose another folder.",
           printable(options_.save), printable(join(replaced, ", ", 3)));
    }
    return replaced;
  }

  void check_free_space() const {
    std::uint64_t needed = set_.total_bytes();
    for (const ModelFile& file : model_files_) needed += file.contents.size();
    const fs::space_info space = fs::space(staging_->files());
    if (space.capacity != 0 && space.available < needed) {  // some FUSE mounts give no figures
      fail(Failure::system,
           "cannot save to {}: it takes {}, and the disk has {} of free space. Free some, or choose another "
           "folder.",
           printable(options_.save), format_bytes(needed), format_bytes(space.available));
    }
  }

  [[nodiscard]] File open_staged(const std::string& name) const {
    return File::open_for_writing(staging_->files() / name);
  }

  /// Writes the start of a staged file, and makes all of it durable.
  void finish_staged(const std::string& name, std::string_view start) const {
    const File file = open_staged(name);
    file.write(0, std::as_bytes(std::span(start)));
    file.sync();
  }

  std::shared_ptr<const File> opened(std::uint32_t saved_file) {
    const std::lock_guard guard(mutex_);
    const auto found = std::ranges::find(open_files_, saved_file, &OpenedFile::first);
    if (found != open_files_.end()) return found->second;
    if (open_files_.size() == most_open_files) open_files_.pop_front();
    auto file = std::make_shared<const File>(open_staged(set_.saved_files()[saved_file].file_name()));
    return open_files_.emplace_back(saved_file, std::move(file)).second;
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

  const Catalog& catalog_;
  const Layout& layout_;
  const Options& options_;
  fs::path target_;
  Diagnostics diagnostics_;
  SavedSet set_;
  std::vector<ModelFile> model_files_;
  std::vector<std::atomic<std::uint32_t>> linear_crcs_;  ///< by output
  std::optional<Staging> staging_;
  std::mutex mutex_;
  std::deque<OpenedFile> open_files_;  ///< the most recently opened; guarded by mutex_
};

}  // namespace

std::unique_ptr<Saver> make_saver(const Catalog& catalog, const Layout& layout, const Options& options,
                                  std::uint64_t part_bytes) {
  return saving_to(options.save,
                   [&] { return std::make_unique<FolderSaver>(catalog, layout, options, part_bytes); });
}

}  // namespace fst
