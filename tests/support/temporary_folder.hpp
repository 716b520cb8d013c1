#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "support/catch.hpp"

namespace fst::test {

/// A new folder, which goes with its contents when this does.
struct TemporaryFolder {
  std::filesystem::path root;

  TemporaryFolder() {
    std::string pattern = std::filesystem::temp_directory_path() / "fst-test-XXXXXX";
    REQUIRE(::mkdtemp(pattern.data()) != nullptr);
    root = pattern;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder() { std::filesystem::remove_all(root); }
};

}  // namespace fst::test
