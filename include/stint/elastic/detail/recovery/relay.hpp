#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/load/direct_run.hpp>
#include <stint/comm/communicator.hpp>
#include <stint/core/detail/block.hpp>
#include <stint/elastic/detail/membership/voting/vote_set.hpp>

namespace stint::detail {

using voting_round = std::function<vote_set(std::string answer)>;

/// Collective: fetches each rank's runs from device to device, out of the donors' blocks.
using direct_fetch = std::function<void(const std::vector<direct_run>& wanted,
                                        const std::vector<block>& offered, const voting_round&)>;

/// A `direct_fetch` over a communicator.
///
/// Every rank learns every request and walks them in one order, so sends and receives pair up and
/// cannot deadlock. Ranks that want the same runs pass them on along a binary tree, so that a
/// donor sends once even if the whole job wants its copy.
template <communicator Communicator>
void relay(Communicator& world, stream_of<Communicator>& stream,
           const std::vector<direct_run>& wanted, const std::vector<block>& offered,
           const voting_round& agree) {
  std::ostringstream mine;
  for (const auto& run : wanted) {
    mine << run.donor << ' ' << run.index << ' ' << run.offset << ' ' << run.to.size() << ' ';
  }
  const auto requests = agree(mine.str());
  for (const auto& request : requests.distinct()) {
    const auto receivers = requests.ranks_saying(request);
    const auto place =
        static_cast<std::size_t>(std::ranges::find(receivers, world.rank()) - receivers.begin());
    std::istringstream runs{request};
    direct_run run;
    for (std::size_t bytes = 0, i = 0; runs >> run.donor >> run.index >> run.offset >> bytes; ++i) {
      if (run.donor == world.rank()) {
        world.send(std::span{offered.at(run.index).data + run.offset, bytes}, receivers[0], stream);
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
