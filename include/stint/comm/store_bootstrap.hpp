#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <thread>

#include <stint/comm/communicator.hpp>
#include <stint/core/error.hpp>
#include <stint/store/store.hpp>

namespace stint {

/// Makes a `bootstrap` whose exchange goes through a store, for ranks that have no `job`. Every
/// start of the ranks needs an empty store, or a new `name` in it, so that no rank reads a dead
/// process's address. An exchange blocks until all ranks have come, or throws `regroup` at the
/// timeout.
inline bootstrap bootstrap_through(const any_store& rendezvous, int rank, int size,
                                   seconds timeout = seconds{600},
                                   const std::string& name = "exchange") {
  auto exchange = [=, rounds = std::make_shared<int>()](const std::string& mine) {
    const auto key = [folder = name + "-" + std::to_string(++*rounds)](int of) {
      return folder + "/" + std::to_string(of);
    };
    if (!rendezvous.create(key(rank), detail::bytes_of(mine), readers::owner)) {
      throw config_error{rendezvous.locate(key(rank)) +
                         " exists already; give each start of the ranks an empty store"};
    }
    const auto deadline = detail::deadline_after(timeout);
    std::vector<std::string> all;
    for (seconds pause{0.001}; static_cast<int>(all.size()) < size;) {
      if (auto next = detail::read_text(rendezvous, key(static_cast<int>(all.size())))) {
        all.push_back(std::move(*next));
      } else if (detail::clock::now() > deadline) {
        throw regroup{"rank " + std::to_string(all.size()) + " did not come to " +
                      rendezvous.locate("")};
      } else {
        std::this_thread::sleep_for(pause);
        pause = std::min(pause * 1.5, seconds{0.1});
      }
    }
    return all;
  };
  return {.rank = rank, .size = size, .exchange = std::move(exchange), .timeout = timeout};
}

}  // namespace stint
