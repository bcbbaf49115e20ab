#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/manifest.hpp>
#include <stint/checkpoint/detail/load/upgrade.hpp>
#include <stint/checkpoint/detail/save/staging_area.hpp>
#include <stint/core/detail/json.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/recovery/restore_attempt.hpp>
#include <stint/elastic/detail/snapshot/transport.hpp>

// Finds the snapshots that earlier generations have left, and restores from them.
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
  io("manifest_bytes", copy.label.manifest_bytes);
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

/// Collective: what earlier generations have left with the members and the spares. Each pool is
/// reported by its lowest rank or, if it has only spares, by the coordinator.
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
  for (const auto& each : gen.members()) {
    const bool is_first = covered.insert(each.memory).second;
    if (is_first && each.id() == gen.self.id()) report(each, memory.inventory());
  }
  for (const auto& spare : place.spares) try {
      if (covered.contains(spare.memory)) continue;
      report(spare, transport.inventory_of(spare.rpc_endpoint(), place.stop));
      covered.insert(spare.memory);
    } catch (const regroup&) {  // NOLINT(bugprone-empty-catch): a spare's loss is no fault.
    }

  snapshot_inventory found;
  for (auto& theirs : gen.ranks().distinct("the snapshots", mine)) {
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

/// Restores a generation from the newest snapshot of which every rank's share is somewhere in
/// memory, with a member or with a spare. All calls are collective.
class snapshot_loader {
 public:
  snapshot_loader(restore_attempt& restore, snapshot_transport& transport,
                  const shared_memory_pool& pool)
      : restore_{&restore}, gen_{&restore.gen}, transport_{&transport}, pool_{&pool} {}

  /// Each turn rules out a version or a damaged copy, so it cannot loop.
  std::optional<version> load_newest() {
    copies_ = take_inventory(*gen_, *transport_, *pool_);
    while (!copies_.empty()) {
      const auto at = copies_.rbegin()->first;
      const bool is_complete = copies_[at].is_complete();
      if (!is_complete && !newest_incomplete_) newest_incomplete_ = at;
      if (!is_complete || !restore_->is_worth_loading(at)) {
        copies_.erase(at);
      } else if (try_to_load(at)) {
        return at;
      }
    }
    return std::nullopt;
  }

  std::optional<version> newest_incomplete() const { return newest_incomplete_; }

 private:
  struct damaged_copy {
    const snapshot_copy* copy;
  };

  void read(const snapshot_copy& copy, std::uint64_t offset, std::span<std::byte> into) const {
    if (copy.memory == gen_->self.memory) return pool_->read(copy.label.slot, offset, into);
    transport_->read(copy.keeper, copy.label.slot, offset, into, gen_->view.stop);
  }

  /// Whether no rank found damage in `action`. Copies in which any did are ruled out.
  bool is_sound(version at, const std::function<void()>& action) {
    std::string mine;
    try {
      action();
    } catch (const damaged_copy& found) {
      mine = found.copy->name();
    }
    const auto damaged = gen_->ranks().distinct("damaged snapshots", mine);
    bool sound = true;
    for (auto& [rank, copies] : copies_[at]) {
      std::erase_if(copies, [&, owner = rank](const snapshot_copy& each) {
        if (std::ranges::count(damaged, each.name()) == 0) return false;
        const auto cause = fmt::format(
            "the copy of rank {}'s snapshot on {} does not match its checksum", owner, each.host);
        gen_->announce(
            {"damage", at.generation, {{"step", at.step}, {"tier", "snapshot"}, {"cause", cause}}});
        sound = false;
        return true;
      });
    }
    std::erase_if(copies_[at], [](const auto& each) { return each.second.empty(); });
    if (copies_[at].empty()) copies_.erase(at);
    return sound;
  }

  std::string manifest_text(const snapshot_copy& copy) const try {
    if (copy.label.manifest_bytes > channel::max_frame / 2) throw damaged_copy{&copy};
    std::string text(copy.label.manifest_bytes, '\0');
    read(copy, copy.label.image_bytes, std::as_writable_bytes(std::span{text}));
    if (decode_manifest(text, "a snapshot").at != copy.label.at) throw damaged_copy{&copy};
    return text;
  } catch (const damage_error&) {
    throw damaged_copy{&copy};
  }

  void add_sources(const manifest& share, const std::vector<snapshot_copy>& copies,
                   source_index& sources) const {
    const auto local = std::ranges::find(copies, gen_->self.memory, &snapshot_copy::memory);
    const auto* copy =
        local != copies.end() ? &*local : &copies[std::size_t(gen_->view.rank()) % copies.size()];
    std::uint64_t start = 0;
    for (const auto& file : share.files) {
      for (const auto& part : file.pieces) {
        const auto read_chunk = [this, copy, &part, start](std::size_t chunk, auto into) {
          read(*copy, start + part.file_offset + chunk * chunk_bytes, into);
          if (checksum(into) != part.checksums[chunk]) throw damaged_copy{copy};
        };
        sources.emplace(part.name, source{&part, read_chunk});
      }
      start += staging_area::footprint(file);
    }
  }

  bool try_to_load(version at) {
    std::map<int, std::string> mine;  // Manifests, by rank.
    const bool has_manifests = is_sound(at, [&] {
      for (const auto& [rank, copies] : copies_[at]) {
        if (copies[0].reporter == gen_->view.rank()) mine[rank] = manifest_text(copies[0]);
      }
    });
    if (!has_manifests) return false;

    std::list<manifest> shares;
    source_index sources;
    for (const auto& theirs : gen_->ranks().distinct("the snapshots' manifests", mine)) {
      for (const auto& [rank, share] : theirs) {
        add_sources(shares.emplace_back(decode_manifest(share, "a snapshot")), copies_[at].at(rank),
                    sources);
      }
    }
    const auto& job = restore_->job;
    auto& whole = restore_->state;
    if (const auto& theirs = shares.front().identity; theirs != job.rules.fingerprint) {
      const auto other = forbidden_differences(theirs, job.rules.fingerprint, job.allowed);
      if (!other.empty())
        throw config_error{"the snapshots of this run belong to another job: " + other};
      copies_.erase(at);  // Only a checkpoint is upgraded.
      return false;
    }
    require_same_data(shares.front(), "the newest snapshot", whole, job.allowed);
    if (!changes_of_order(shares.front(), whole).empty()) {
      copies_.erase(at);
      return false;
    }
    const restore_plan plan{restore_->missing_at(at), sources, "the snapshots"};
    if (!gen_->ranks().all("the snapshots cover the state", plan.gaps().empty())) {
      copies_.erase(at);
      return false;
    }
    if (whole.at != at) whole.invalidate();
    whole.initial = false;
    return is_sound(at, [&] { plan.execute(job.device.get()); });
  }

  restore_attempt* restore_;
  generation_state* gen_;
  snapshot_transport* transport_;
  const shared_memory_pool* pool_;
  snapshot_inventory copies_;
  std::optional<version> newest_incomplete_;
};

}  // namespace stint::detail
