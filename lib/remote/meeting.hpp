// Memory that the processes of one user on one machine find by a topic.
//
// It has no name in any file system, so it takes nothing of /dev/shm, and the kernel frees it with its last
// user however that ends. One of the processes listens on a socket in Linux's abstract namespace, and hands
// the memory's descriptor to whoever comes. When it leaves, another takes its place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "sys/file.hpp"

namespace fst {

class Meeting {
 public:
  /// The first to come gets zeros, and `prepare` is called on them before any other sees them. Null if a
  /// sandbox, a limit or a process that doesn't answer is in the way.
  static std::unique_ptr<Meeting> join(const std::string& topic, std::uint64_t bytes,
                                       const std::function<void(std::byte*)>& prepare);

  Meeting(const Meeting&) = delete;
  Meeting& operator=(const Meeting&) = delete;
  ~Meeting();

  [[nodiscard]] std::byte* memory() const { return memory_; }

  /// This member's own opening of the memory, for locks that end with it.
  [[nodiscard]] const File& own_file() const { return own_file_; }

 private:
  Meeting(std::string name, std::uint64_t bytes) : name_(std::move(name)), bytes_(bytes) {}

  bool map(File shared);
  void serve(const std::stop_token& stop);

  std::string name_;
  std::uint64_t bytes_;
  std::byte* memory_ = nullptr;
  File shared_file_;
  File own_file_;
  File listener_;
  std::jthread server_;
};

}  // namespace fst
