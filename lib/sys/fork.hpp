// A forked child inherits objects but not their threads, so it can neither join them nor wait for them.
#pragma once

#include <unistd.h>

#include <memory>
#include <string_view>
#include <utility>

#include "sys/fail.hpp"

namespace fst {

/// As make_shared, but a forked child abandons the object and doesn't destroy it.
template <class T, class... Args>
std::shared_ptr<T> make_process_bound(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [maker = getpid()](T* object) {
            if (getpid() == maker) delete object;
          }};
}

/// Remembers the process that made it.
class HomeProcess {
 public:
  /// Throws Error (usage) in a forked child.
  void require(std::string_view what) const {
    if (getpid() == id_) return;
    fail(Failure::usage,
         "this {} was made before a fork, and its threads stayed in the parent. Make a new one in the child.",
         what);
  }

 private:
  pid_t id_ = getpid();
};

}  // namespace fst
