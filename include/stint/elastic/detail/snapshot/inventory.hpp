#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/snapshot/transport.hpp>

// Finds the snapshots that earlier generations have left. Only the coordinator learns of them all.
namespace stint::detail {

/// One copy of one rank's snapshot.
struct snapshot_copy {
  slot_label label{};
  std::string memory{};
  std::string host{};
  endpoint keeper{};  ///< Some process that can read that memory.
  int reporter = 0;

  std::string name() const { return memory + "#" + std::to_string(label.slot); }
};

template <class Io>
void fields(Io io, snapshot_copy& copy) {
  fields(io, copy.label.at);
  io("slot", copy.label.slot);
  io("rank", copy.label.rank);
  io("ranks", copy.label.ranks);
  io("image_bytes", copy.label.image_bytes);
  io("index_bytes", copy.label.index_bytes);
  io("memory", copy.memory);
  io("host", copy.host);
  io("keeper", copy.keeper);
  io("reporter", copy.reporter);
}

/// The copies of one version, by the rank that took them.
struct snapshot_set : std::map<int, std::vector<snapshot_copy>> {
  bool is_complete() const {
    return !empty() && std::ssize(*this) == begin()->second[0].label.ranks;
  }

  bool is_replicated() const {
    return is_complete() &&
           std::ranges::all_of(*this, [](const auto& each) { return each.second.size() > 1; });
  }
};

using snapshot_inventory = std::map<version, snapshot_set>;

/// Collective: what the members and the spares have, on the coordinator. Each pool is reported by
/// its lowest rank or, if it has only spares, by the coordinator.
inline snapshot_inventory take_inventory(generation_state& gen, snapshot_transport& transport,
                                         const shared_memory_pool& memory) {
  const auto& place = gen.view;
  std::vector<snapshot_copy> mine;
  const auto report = [&](const process& keeper, const std::vector<slot_label>& labels) {
    for (const auto& each : labels) {
      mine.push_back({each, keeper.memory, keeper.host, keeper.rpc_endpoint(), place.rank()});
    }
  };
  std::set<std::string> covered;
  std::vector<bool> is_first;
  for (const auto& each : gen.members()) is_first.push_back(covered.insert(each.memory).second);
  if (gen.ranks().scatter("who reports a pool", is_first)) report(gen.self, memory.inventory());
  for (const auto& spare : place.spares) try {
      if (covered.contains(spare.memory)) continue;
      report(spare, transport.inventory_of(spare.rpc_endpoint(), place.stop));
      covered.insert(spare.memory);
    } catch (const regroup&) {  // NOLINT(bugprone-empty-catch): a spare's loss is no fault.
    }

  snapshot_inventory found;
  for (auto& theirs : gen.ranks().collect("the snapshots", mine)) {
    for (auto& each : theirs) {
      if (each.label.at.generation >= place.generation) continue;
      found[each.label.at][each.label.rank].push_back(std::move(each));
    }
  }
  return found;
}

/// The version that must stay while the next is written, of those from step `first` to `last`: the
/// newest that would survive the loss of a host, or else the newest that is complete.
inline std::optional<version> best_to_keep(const snapshot_inventory& found, std::int64_t first,
                                           std::int64_t last) {
  std::optional<version> complete;
  std::optional<version> replicated;
  for (const auto& [at, copies] : found) {
    if (at.step < first || at.step > last) continue;
    if (copies.is_complete()) complete = at;
    if (copies.is_replicated()) replicated = at;
  }
  return replicated ? replicated : complete;
}

}  // namespace stint::detail
