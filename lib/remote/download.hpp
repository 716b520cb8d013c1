// The folder of --download, which ends up as an ordinary copy of the model.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "fst/progress.hpp"
#include "remote/kept_file.hpp"

namespace fst {

class Download {
 public:
  /// Touches nothing yet.
  Download(const std::string& folder, double timeout_seconds);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  /// Where a whole copy of this version is, from an earlier run or from this one.
  [[nodiscard]] std::optional<std::string> copy_of(const RemoteFile& file) const;

  struct Wanted {
    RemoteFile* file = nullptr;
    std::string name;  ///< within the folder
    bool holds_weights = false;
  };

  /// Gives the file that the server has now under a name that was kept earlier: null if it has none, and
  /// nothing if it refuses to say.
  using FindAgain = std::function<std::optional<const RemoteFile*>(const std::string& name)>;

  /// Readies the folder: removes the files that the server has replaced, so that it never holds a mix, and
  /// fetches all that hold no weights. `model` is the lasting name of the server's folder. Throws Error
  /// (usage) if something is in the way.
  void start(const std::string& model, std::span<const Wanted> wanted, const FindAgain& find_again,
             Diagnostics& diagnostics);

  /// Throws Error (system) if what is lacking would not fit.
  void require_room() const;

  /// Null unless it is one of the wanted.
  [[nodiscard]] KeptFile* kept(const RemoteFile& file);

  /// Fetches what no load has needed, and gives every file its name. Gives a line for the report.
  std::string finish(const OnProgress& on_progress);

  /// Removes the finished copy of the file with this URL, so that no later start takes it for a good one.
  void discard(const std::string& path) const;

 private:
  void refuse_strangers(const std::string& model, std::span<const Wanted> wanted,
                        std::span<const KeptVersion> records) const;
  void clear_if_outdated(const KeptVersion& seen, const RemoteFile* now, Diagnostics& diagnostics) const;
  void complete(std::span<KeptFile* const> files, const OnProgress& on_progress) const;

  std::filesystem::path folder_;
  double timeout_seconds_;
  std::map<const RemoteFile*, KeptFile> files_;
};

/// Whether the folder holds a finished download of the model with this lasting name, and nothing unfinished.
bool holds_download_of(const std::string& folder, const std::string& model);

}  // namespace fst
