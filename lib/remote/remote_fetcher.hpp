#pragma once

#include <memory>
#include <vector>

#include "io/source.hpp"
#include "remote/download.hpp"

namespace fst {

struct FileToFetch {
  RemoteFile* remote = nullptr;
  KeptFile* kept = nullptr;  ///< with --download
  std::uint64_t data_offset = 0;
};

/// Its readers make one ranged request for each read, many at once, straight into the read's memory.
std::unique_ptr<Fetcher> make_remote_fetcher(Client& client, std::vector<FileToFetch> files,
                                             const FetchRequest& request);

}  // namespace fst
