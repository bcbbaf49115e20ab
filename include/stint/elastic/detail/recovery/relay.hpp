#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <vector>

#include <stint/comm/communicator.hpp>
#include <stint/core/detail/block.hpp>
#include <stint/elastic/control_group.hpp>

namespace stint::detail {

/// Collective: fetches each rank's runs from device to device, out of the donors' blocks.
using direct_fetch = std::function<void(const std::vector<direct_run>& wanted,
                                        const std::vector<block>& offered, control_group&)>;

/// A `direct_run` as the other ranks know it.
struct relayed_run {
  int donor = 0;
  std::size_t index = 0;
  std::size_t offset = 0;
  std::size_t bytes = 0;
};

template <class Io>
void fields(Io io, relayed_run& run) {
  io("donor", run.donor);
  io("index", run.index);
  io("offset", run.offset);
  io("bytes", run.bytes);
}

/// A `direct_fetch` over a communicator.
///
/// Every rank learns every request and walks them in one order, so sends and receives pair up and
/// cannot deadlock. Ranks that want the same runs pass them on along a binary tree, so that a
/// donor sends once even if the whole job wants its copy.
template <communicator Communicator>
void relay(Communicator& world, stream_of<Communicator>& stream,
           const std::vector<direct_run>& wanted, const std::vector<block>& offered,
           control_group& ranks) {
  std::vector<relayed_run> mine;
  mine.reserve(wanted.size());
  for (const auto& run : wanted) mine.push_back({run.donor, run.index, run.offset, run.to.size()});
  for (const auto& [runs, receivers] : ranks.by_value("runs to relay", mine)) {
    const auto place =
        static_cast<std::size_t>(std::ranges::find(receivers, world.rank()) - receivers.begin());
    for (std::size_t i = 0; i < runs.size(); ++i) {
      const auto& run = runs[i];
      if (run.donor == world.rank()) {
        world.send(std::span{offered.at(run.index).data + run.offset, run.bytes}, receivers[0],
                   stream);
      }
      if (place == receivers.size()) continue;
      world.receive(wanted[i].to, place == 0 ? run.donor : receivers[(place - 1) / 2], stream);
      for (const auto child : {2 * place + 1, 2 * place + 2}) {
        if (child < receivers.size()) world.send(wanted[i].to, receivers[child], stream);
      }
    }
  }
  world.wait();
}

}  // namespace stint::detail
