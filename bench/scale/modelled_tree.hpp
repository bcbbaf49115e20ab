#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/codec.hpp>
#include <stint/elastic/detail/membership/member_link.hpp>
#include <stint/net/detail/channel.hpp>

#include "network.hpp"
#include "rank_meter.hpp"
#include "throttle.hpp"

namespace scale {

/// One generation's control tree among threads. Each rank packs, unpacks, merges and cuts what it
/// would in the protocol, but the frames pass through memory and take modelled time. A round wakes
/// a rank at most three times.
class modelled_tree {
 public:
  modelled_tree(const stint::detail::member_list& members, int fan_out, throttle& gate)
      : gate_{&gate}, nodes_(members.members.size()) {
    hand_down(coordinator_update(members, {}), fan_out);
  }

  const stint::detail::local_view& view_of(int rank) const { return at(rank).view; }

  /// A member's link to this tree, which must outlive it.
  class link final : public stint::detail::member_link {
   public:
    link(modelled_tree& tree, int own) : member_link{tree.view_of(own)}, tree_{&tree} {}

    void abandon(stint::detail::fault_kind /*kind*/, const std::string& cause) override {
      throw stint::error{"a rank has ended the generation: " + cause};
    }

    void mark_responsive() override {}
    std::optional<stint::detail::fault> end() override { return std::nullopt; }
    bool is_any_rank_in_section() override { return false; }

   private:
    stint::detail::vote_set exchange(stint::detail::vote_set mine,
                                     stint::detail::round_kind /*kind*/) override {
      return tree_->exchange(rank(), std::move(mine));
    }

    modelled_tree* tree_;
  };

 private:
  using ballot = stint::detail::ballot;
  using verdict = stint::detail::verdict;

  struct frame {
    std::shared_ptr<const std::string> bytes;
    moment first_byte;  ///< At the receiver.
  };

  struct node {
    stint::detail::local_view view;
    std::map<int, std::vector<int>> ranks_below;  ///< By the rank of the child that leads to them.
    std::mutex mutex;
    std::condition_variable filled;
    std::vector<frame> inbox;
    std::size_t awaited = 0;
  };

  const node& at(int rank) const { return nodes_.at(static_cast<std::size_t>(rank)); }
  node& at(int rank) { return nodes_.at(static_cast<std::size_t>(rank)); }

  void hand_down(const stint::detail::view_update& update, int fan_out) {
    auto& self = at(update.subtree.front().rank);
    self.view = stint::detail::local_view::from(update, fan_out);
    for (const auto& [place, part] : self.view.split_for_children(update)) {
      auto& below = self.ranks_below[part.subtree.front().rank];
      for (const auto& each : part.subtree) below.push_back(each.rank);
      hand_down(part, fan_out);
    }
  }

  stint::detail::vote_set exchange(int rank, stint::detail::vote_set mine) {
    auto& self = at(rank);
    ++rank_meter::current()->counts().rounds;
    ballot subtree{self.view.generation, 0, std::move(mine)};
    if (!self.ranks_below.empty()) {
      receive(self, self.ranks_below.size(), [&](const std::string& bytes) {
        subtree.votes.merge(std::get<ballot>(stint::detail::decode(bytes)).votes);
      });
    }
    verdict result{std::move(subtree)};
    std::shared_ptr<const std::string> last_sent;
    const stint::detail::scope_exit drop{[&] {
      const rank_meter::paused pause;
      last_sent.reset();
    }};
    if (!self.view.is_coordinator()) {
      send(self.view.parent.rank, stint::detail::encode(ballot{std::exchange(result, {})}),
           last_sent);
      receive(self, 1, [&](const std::string& bytes) {
        result = std::get<verdict>(stint::detail::decode(bytes));
      });
    }
    for (const auto& [child, below] : self.ranks_below)
      send(child, stint::detail::encode(result.cut_to(below)), last_sent);
    return result.votes.cut_to(rank);
  }

  /// Equal frames in a row share their memory, which is counted for neither end.
  void send(int receiver, const std::string& bytes, std::shared_ptr<const std::string>& last) {
    if (bytes.size() > stint::detail::channel::max_frame)
      throw stint::error{"a round needs a frame of " + std::to_string(bytes.size()) + " bytes"};
    const rank_meter::paused pause;
    auto& meter = *pause.meter();
    meter.counts().control_bytes += std::ssize(bytes);
    auto first_byte = meter.now();
    auto sent = first_byte;
    sent.time += network::transfer_time(bytes.size());
    meter.advance_to(sent);
    first_byte.time += network::latency;
    ++first_byte.tree_edges;

    if (!last || *last != bytes) last = std::make_shared<const std::string>(bytes);
    auto& to = at(receiver);
    const std::scoped_lock lock{to.mutex};
    to.inbox.push_back({last, first_byte});
    if (to.inbox.size() == to.awaited) to.filled.notify_one();
  }

  /// Waits for that many frames, and handles them in the order of their modelled arrival.
  void receive(node& self, std::size_t count, const auto& handle) {
    auto& meter = *rank_meter::current();
    std::vector<frame> frames;
    {
      const rank_meter::paused pause;
      gate_->leave();
      frames = take(self, count);
      std::ranges::sort(frames, std::less{}, &frame::first_byte);
      gate_->enter();
    }
    nanoseconds link_free{};
    for (const auto& [bytes, first_byte] : frames) {
      auto arrival = first_byte;
      link_free = arrival.time =
          std::max(arrival.time, link_free) + network::transfer_time(bytes->size());
      meter.advance_to(arrival);
      meter.counts().control_bytes += std::ssize(*bytes);
      handle(*bytes);
    }
    const rank_meter::paused pause;
    frames = std::vector<frame>{};
  }

  static std::vector<frame> take(node& self, std::size_t count) {
    std::unique_lock lock{self.mutex};
    self.awaited = count;
    self.filled.wait(lock, [&] { return self.inbox.size() == count; });
    self.awaited = 0;
    return std::exchange(self.inbox, {});
  }

  throttle* gate_;
  std::vector<node> nodes_;  ///< By rank.
};

}  // namespace scale
