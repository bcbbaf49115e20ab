#pragma once

#include <dlfcn.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string_view>
#include <typeinfo>

namespace stint::detail {

/// Counts this thread's calls of `set_lr`, by who made them.
///
/// An optimizer has no list of its schedulers. A call of `set_lr` from LibTorch's own code is the
/// only sign that one exists, and so that it has a counter which a restore would lose.
struct rate_calls {
  std::int64_t by_program = 0;
  std::int64_t by_schedulers = 0;

  static rate_calls& of_thread() {
    thread_local rate_calls calls;
    return calls;
  }

  /// From now on, calls on `options` are counted. The object keeps its address, since the program
  /// may hold a reference to it. Options of the program's own type are left alone.
  template <class Options>
  static void count_on(Options& options) {
    static_assert(sizeof(counted<Options>) == sizeof(Options));
    if (typeid(options) != typeid(Options)) return;
    const Options values = options;
    std::destroy_at(&options);
    new (&options) counted<Options>{values};
  }

 private:
  template <class Options>
  struct counted final : Options {
    explicit counted(const Options& values) : Options{values} {}

    [[gnu::noinline]] void set_lr(double rate) override {
      auto& calls = of_thread();
      ++(is_in_torch_optim(__builtin_return_address(0)) ? calls.by_schedulers : calls.by_program);
      Options::set_lr(rate);
    }
  };

  static bool is_in_torch_optim(const void* code) {
    thread_local std::map<const void*, bool> known;  // dladdr reads all of LibTorch's symbols.
    const auto [entry, is_new] = known.try_emplace(code, false);
    if (Dl_info found{}; is_new && ::dladdr(code, &found) != 0 && found.dli_sname != nullptr) {
      entry->second = std::string_view{found.dli_sname}.starts_with("_ZN5torch5optim");
    }
    return entry->second;
  }
};

}  // namespace stint::detail
