#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/manifest.hpp>
#include <stint/checkpoint/detail/load/loader.hpp>
#include <stint/checkpoint/detail/load/upgrade.hpp>
#include <stint/checkpoint/detail/save/staging_area.hpp>
#include <stint/elastic/detail/snapshot/inventory.hpp>

namespace stint::detail {

/// Restores a generation from the newest snapshot of which every rank's share is somewhere in
/// memory, with a member or with a spare. All calls are collective.
class snapshot_loader {
 public:
  snapshot_loader(assembly& members, state_transfer& donations, const shared_memory_pool& memory,
                  state_contents& whole, const load_context& context)
      : members_{&members},
        donations_{&donations},
        memory_{&memory},
        whole_{&whole},
        context_{&context} {}

  /// Each turn rules out a version or a damaged copy, so it cannot loop.
  std::optional<version> load_newest(const std::function<bool(version)>& is_worth_loading) {
    copies_ = take_inventory(*members_, *donations_, *memory_);
    while (!copies_.empty()) {
      const auto at = copies_.rbegin()->first;
      const bool is_complete = copies_[at].is_complete();
      if (!is_complete && !newest_incomplete_) newest_incomplete_ = at;
      if (!is_complete || !is_worth_loading(at)) {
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

  const generation_view& place() const { return members_->place(); }

  void read(const snapshot_copy& copy, std::uint64_t offset, std::span<std::byte> into) const {
    if (copy.memory == members_->self().memory) return memory_->read(copy.label.slot, offset, into);
    donations_->read_slot(copy.keeper, copy.label.slot, offset, into, place().stop);
  }

  /// Whether no rank found damage in `action`. Copies in which any did are ruled out.
  bool is_sound(version at, const std::function<void()>& action) {
    std::string mine;
    try {
      action();
    } catch (const damaged_copy& found) {
      mine = found.copy->name();
    }
    const auto damaged = members_->agree(mine).answers;
    bool sound = true;
    for (auto& [rank, copies] : copies_[at]) {
      std::erase_if(copies, [&, owner = rank](const snapshot_copy& each) {
        if (!damaged.contains(each.name())) return false;
        const auto cause = fmt::format(
            "the copy of rank {}'s snapshot on {} does not match its checksum", owner, each.host);
        context_->on_event(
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
    const auto local = std::ranges::find(copies, members_->self().memory, &snapshot_copy::memory);
    const auto* copy =
        local != copies.end() ? &*local : &copies[std::size_t(place().rank()) % copies.size()];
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
        if (copies[0].reporter == place().rank()) mine[rank] = manifest_text(copies[0]);
      }
    });
    if (!has_manifests) return false;

    std::list<manifest> shares;
    source_index sources;
    for (const auto& text : members_->agree(pack(mine)).distinct()) {
      for (const auto& [rank, share] : unpack<decltype(mine)>(text)) {
        add_sources(shares.emplace_back(decode_manifest(share, "a snapshot")), copies_[at].at(rank),
                    sources);
      }
    }
    if (const auto& theirs = shares.front().identity; theirs != context_->identity) {
      const auto other = forbidden_differences(theirs, context_->identity, context_->allowed);
      if (!other.empty())
        throw config_error{"the snapshots of this run belong to another job: " + other};
      copies_.erase(at);  // Only a checkpoint is upgraded.
      return false;
    }
    require_same_data(shares.front(), "the newest snapshot", *whole_, context_->allowed);
    if (!changes_of_order(shares.front(), *whole_).empty()) {
      copies_.erase(at);
      return false;
    }
    auto wanted = addresses_of(whole_->blocks);
    std::erase_if(wanted, [&](const block* each) { return each->held && whole_->at == at; });
    const restore_plan plan{wanted, sources, "the snapshots"};
    if (members_->agree(plan.gaps().empty() ? "covered" : "gap").answers.contains("gap")) {
      copies_.erase(at);
      return false;
    }
    if (whole_->at != at) whole_->invalidate();
    whole_->initial = false;
    return is_sound(at, [&] { plan.execute(context_->device); });
  }

  assembly* members_;
  state_transfer* donations_;
  const shared_memory_pool* memory_;
  state_contents* whole_;
  const load_context* context_;
  snapshot_inventory copies_;
  std::optional<version> newest_incomplete_;
};

}  // namespace stint::detail
