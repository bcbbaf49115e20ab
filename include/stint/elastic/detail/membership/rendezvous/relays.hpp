#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/job_shape.hpp>
#include <stint/elastic/detail/membership/local_view.hpp>
#include <stint/elastic/detail/membership/messages.hpp>

// The relays of a join phase: a relay's own work, and how a candidate chooses relays at a cold
// start.
namespace stint::detail {

/// Batches the join messages of a follower's children for the candidate, which is so spared a TLS
/// handshake with each. The children are its leaves in the last tree, or newcomers at a cold start.
class join_relay {
 public:
  join_relay() = default;

  explicit join_relay(const std::vector<endpoint>& children) {
    for (const auto& each : children) {
      children_[each.id] = each;
      awaited_.insert(each.id);
    }
  }

  const std::map<process_id, endpoint>& children() const { return children_; }
  bool has_batch() const { return !batch_.empty(); }

  /// Adds a child's status to the batch. Returns whether that child was the last one awaited.
  bool add(const member_status& child) {
    batch_.push_back(child);
    return awaited_.erase(child.id) > 0 && awaited_.empty();
  }

  void add_newcomer(const process& newcomer) {
    children_[newcomer.id()] = newcomer.control;
    newcomers_.push_back(newcomer);
  }

  join_message take_batch(std::int64_t generation) {
    return {generation, std::exchange(batch_, {}), std::exchange(newcomers_, {})};
  }

 private:
  std::map<process_id, endpoint> children_;
  std::set<process_id> awaited_;
  std::vector<member_status> batch_;
  std::vector<process> newcomers_;
};

/// The relays that a candidate chooses at a cold start, when there is no old tree to use. The first
/// processes to arrive are named in the beat record. The rest join through them and become their
/// children, so each process makes one TLS handshake and none has to make thousands.
class bootstrap_relays {
 public:
  explicit bootstrap_relays(const job_shape& shape)
      : fan_out_{static_cast<std::size_t>(shape.fan_out)}, wanted_{wanted_for(shape)} {}

  static std::size_t wanted_for(const job_shape& shape) {
    return static_cast<std::size_t>(
        std::clamp((shape.ranks - 2) / shape.fan_out, 0, shape.fan_out));
  }

  /// Whether a newcomer goes to the candidate while no relays are named. About twice enough do.
  static bool volunteers(process_id id, const job_shape& shape) {
    return id / 2 % static_cast<process_id>(shape.ranks) < 2 * wanted_for(shape) ||
           wanted_for(shape) == 0;
  }

  /// The relays to name in the beat record: none, until there are enough.
  std::vector<endpoint> all() const {
    return chosen_.size() == wanted_ ? chosen_ : std::vector<endpoint>{};
  }

  /// Notes who joined through whom. Returns whether this newcomer was the last relay needed.
  bool on_arrival(const endpoint& newcomer, process_id through) {
    if (newcomer.id != through) {
      relay_of_[newcomer.id] = through;
      return false;
    }
    if (chosen_.size() == wanted_ || index_of(through) < chosen_.size()) return false;
    chosen_.push_back(newcomer);
    return chosen_.size() == wanted_;
  }

  /// The newcomers that last joined through that process.
  std::vector<process_id> children_of(process_id relay) const {
    std::vector<process_id> children;
    if (index_of(relay) == chosen_.size()) return children;
    for (const auto& [id, through] : relay_of_) {
      if (through == relay) children.push_back(id);
    }
    return children;
  }

  /// The nodes at which the newcomers' links so far would be those of the tree.
  node_map nodes() const {
    node_map linked;
    std::vector<std::size_t> children(chosen_.size());
    for (const auto& [id, relay] : relay_of_) {
      const auto parent = index_of(relay);
      if (parent == chosen_.size() || children[parent] == fan_out_) continue;
      linked[id] = static_cast<int>((1 + parent) * fan_out_ + ++children[parent]);
    }
    for (int node = 0; const auto& each : chosen_) linked[each.id] = ++node;
    return linked;
  }

 private:
  std::size_t index_of(process_id id) const {
    return static_cast<std::size_t>(std::ranges::find(chosen_, id, &endpoint::id) -
                                    chosen_.begin());
  }

  std::size_t fan_out_;
  std::size_t wanted_;
  std::vector<endpoint> chosen_;
  std::map<process_id, process_id> relay_of_;
};

}  // namespace stint::detail
