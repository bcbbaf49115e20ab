#pragma once

// Binds a generation's host communicators, which PyTorch's process groups are made of on the CPU.
#include <nanobind/stl/shared_ptr.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "generation.hpp"

namespace binding {

/// All groups queue on the stream of the commit, so their calls run in the program's order.
class group_handle {
 public:
  /// Without `members` it is the world.
  group_handle(std::shared_ptr<generation_handle> gen, const std::string& name,
               const std::vector<int>& members)
      : gen_{std::move(gen)},
        group_{members.empty() ? &(*gen_)->world() : &(*gen_)->group_among(name, members)} {}

  backend* operator->() const {
    gen_->operator->();  // It throws if the communicator is gone.
    return group_;
  }
  stream& on() const { return gen_->stream_of(0); }
  void wait() const { gen_->wait_for(*operator->()); }

 private:
  std::shared_ptr<generation_handle> gen_;
  backend* group_;
};

inline void bind_group(nb::module_& module) {
  using group = const group_handle&;
  using tensor = const elements&;
  using counts = const std::vector<std::size_t>&;
  using transfers = const std::vector<std::pair<elements, int>>&;
  using stint::reduction;

  nb::enum_<reduction>(module, "Reduction")
      .value("SUM", reduction::sum)
      .value("MIN", reduction::min)
      .value("MAX", reduction::max)
      .value("AVG", reduction::average);

  nb::class_<group_handle> type{module, "Group"};
  type.def(nb::init<std::shared_ptr<generation_handle>, std::string, std::vector<int>>(),
           without_gil{});
  const auto define = [&](const char* name, auto call) { type.def(name, call, without_gil{}); };
  define("wait", &group_handle::wait);
  define("barrier", [](group all) { all->barrier(all.on()); });
  define("all_reduce", [](group all, tensor data, reduction op) {
    all->all_reduce(view_of(data), all.on(), op);
  });
  define("reduce", [](group all, tensor data, int root, reduction op) {
    all->reduce(view_of(data), root, all.on(), op);
  });
  define("reduce_scatter", [](group all, tensor in, tensor out, counts each, reduction op) {
    all->reduce_scatter(view_of(in), view_of(out), each, all.on(), op);
  });
  define("all_gather", [](group all, tensor in, tensor out, counts each) {
    all->all_gather(view_of(in), view_of(out), each, all.on());
  });
  define("broadcast",
         [](group all, tensor data, int root) { all->broadcast(view_of(data), root, all.on()); });
  define("all_to_all", [](group all, tensor in, counts sent, tensor out, counts received) {
    all->all_to_all(view_of(in), sent, view_of(out), received, all.on());
  });
  define("send_receive", [](group all, transfers sent, transfers received) {
    std::vector<stint::outgoing> sends;
    std::vector<stint::incoming> receives;
    for (const auto& [data, to] : sent) sends.push_back({view_of(data), to});
    for (const auto& [data, from] : received) receives.push_back({view_of(data), from});
    all->send_receive(sends, receives, all.on());
  });
}

}  // namespace binding
