#pragma once

#include <string>

namespace fst {

/// A library loaded at run time. It is never unloaded: GPU and MPI runtimes leave threads and exit handlers.
class SharedLibrary {
 public:
  /// Throws Error (unavailable) with the loader's reason.
  explicit SharedLibrary(const std::string& name);

  /// Throws Error (unavailable) if the library lacks it.
  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;
  void* handle_;
};

}  // namespace fst
