#pragma once

#include <dlfcn.h>

#include <string>

namespace stint::detail {

/// Loads a library that a host may lack. It is never unloaded, since drivers leave threads and
/// callbacks behind.
class shared_library {
 public:
  explicit shared_library(const char* name)
      : handle_{::dlopen(name, RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE)} {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): each thread has its own message.
    if (handle_ == nullptr) problem_ = ::dlerror();
  }

  explicit operator bool() const { return handle_ != nullptr; }
  const std::string& problem() const { return problem_; }

  /// Becomes a pointer to whichever function it initialises, and a null one if there is none.
  struct symbol {
    void* address;

    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  symbol find(const char* name) const {
    return {handle_ == nullptr ? nullptr : ::dlsym(handle_, name)};
  }

 private:
  void* handle_;
  std::string problem_;
};

}  // namespace stint::detail
