#pragma once

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <stint/checkpoint/detail/format/manifest.hpp>
#include <stint/checkpoint/detail/format/names.hpp>
#include <stint/checkpoint/detail/policy/history.hpp>
#include <stint/checkpoint/detail/save/finite.hpp>
#include <stint/store/detail/in_parallel.hpp>

// Retention: which old checkpoints the rank that completes a new one deletes, and the pins that
// prevent that.
namespace stint::detail {

// Pins keep a checkpoint from retention while another program reads it. The reader and retention
// each create a marker file and then look for the other's, so at least one of them gives way.
// Markers are empty and only listed, so they need no encryption key.

inline constexpr std::string_view pin_prefix = "pin.";
inline constexpr const char* deletion_marker = "leaving";

inline std::string pin_key(const std::string& folder, const std::string& label) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_';
  };
  if (label.empty() || label.size() > 64 || !std::ranges::all_of(label, is_plain)) {
    throw config_error{"the label '" + label + "' is not 1 to 64 letters, digits, - and _"};
  }
  return key_below(folder, std::string{pin_prefix} + label);
}

inline std::vector<std::string> pins_on(const any_store& run, const std::string& folder) {
  std::vector<std::string> labels;
  for (const auto& name : run.list(folder)) {
    if (name.starts_with(pin_prefix)) labels.push_back(name.substr(pin_prefix.size()));
  }
  return labels;
}

/// Pins a checkpoint. False if it has been deleted, or is being deleted.
inline bool try_to_pin(const any_store& run, const std::string& folder, const std::string& label) {
  const auto key = pin_key(folder, label);
  const auto is_pinnable = [&] {
    const auto names = run.list(folder);
    return std::ranges::count(names, deletion_marker) == 0 &&
           std::ranges::count(names, manifest_key("")) > 0;
  };
  if (!is_pinnable()) return false;
  const bool is_new = run.create(key, {});
  if (is_pinnable()) return true;
  if (is_new) run.remove(key);
  return false;
}

/// Marks a complete checkpoint for deletion, so that it cannot be pinned. False if it is pinned.
inline bool try_mark_for_deletion(const any_store& run, const std::string& folder) {
  if (!pins_on(run, folder).empty()) return false;
  try {
    run.create(key_below(folder, deletion_marker), {});
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): a full disk must still be emptied.
  }
  if (pins_on(run, folder).empty()) return true;
  run.remove(key_below(folder, deletion_marker));
  return false;
}

/// The file in which a restore records damage, since only reading every byte would find it again.
inline std::string damage_note_key(version at) {
  return key_below(checkpoint_key(at), "damaged.txt");
}

/// Checks all that can be known without reading a shard: no restore has found damage, the manifest
/// matches its checksum, and the files have their number and their size.
inline bool looks_intact(const any_store& run, version at) try {
  if (run.size(damage_note_key(at))) return false;
  const auto folder = checkpoint_key(at);
  const auto whole = read_manifest(run, folder);
  std::vector<std::string> keys;
  for (const auto& name : run.list(folder)) {
    if (name.starts_with("shard-") && name.ends_with(".safetensors"))
      keys.push_back(key_below(folder, name));
  }
  for (int writer = 0; whole.has_index_files() && writer < whole.ranks; ++writer)
    keys.push_back(index_key(folder, writer));
  std::atomic<std::uint64_t> bytes = 0;
  in_parallel(keys.size(), requests_for(keys.size()),
              [&](std::size_t i) { bytes += run.size(keys[i]).value_or(0); });
  return keys.size() == whole.files && bytes == whole.bytes;
} catch (const damage_error&) {
  return false;
} catch (const config_error&) {
  return false;  // Of a format that this release could not fall back to.
}

/// The checkpoints without those whose steps a later generation has taken again.
inline std::vector<version> lineage_of(const std::vector<version>& complete) {
  std::vector<version> lineage;
  for (const auto at : complete) {
    while (!lineage.empty() && lineage.back().step >= at.step) lineage.pop_back();
    lineage.push_back(at);
  }
  return lineage;
}

/// Chooses the checkpoints to keep. One that is rolled back or does not look intact does not count
/// towards `newest`, but stays as long as it would have otherwise: a suspicion never deletes
/// anything. The newest checkpoint whose values are all finite stays too.
struct retention {
  int newest = 2;
  std::int64_t every = 0;
  bool (*is_intact)(const any_store&, version) = looks_intact;
  std::int64_t sound_step = -1;  ///< The newest checkpoint up to this step stays too.

  /// `complete` is oldest first, and ends with the one that has just been written.
  std::set<version> choose(const any_store& run, std::vector<version> complete,
                           const history& past = {}) const {
    std::set<version> kept{complete.back()};
    int still_needed = newest - 1;
    for (auto at = complete.rbegin() + 1; at != complete.rend() && still_needed > 0; ++at) {
      kept.insert(*at);
      if (!past.abandons(*at) && is_intact(run, *at)) --still_needed;
    }
    std::erase_if(complete, [&](version at) { return past.abandons(at); });
    const auto lineage = lineage_of(complete);
    if (every > 0) add_milestones(run, lineage, kept);
    const auto beyond = std::ranges::upper_bound(lineage, sound_step, {}, &version::step);
    if (beyond != lineage.begin()) kept.insert(*std::prev(beyond));
    const auto finite = std::ranges::find_if(lineage.rbegin(), lineage.rend(), [&](version at) {
      return !run.size(not_finite_note_key(at));
    });
    if (finite != lineage.rend()) kept.insert(*finite);
    return kept;
  }

 private:
  /// Keeps the first checkpoint at or after each multiple of `every`, even if a save was skipped.
  void add_milestones(const any_store& run, const std::vector<version>& lineage,
                      std::set<version>& kept) const {
    std::int64_t last_covered = 0;
    for (std::size_t i = 0; i < lineage.size(); ++i) {
      const auto multiple = lineage[i].step / every;
      if (multiple <= last_covered) continue;
      kept.insert(lineage[i]);
      const bool has_alternative =
          i + 1 < lineage.size() && lineage[i + 1].step / every == multiple;
      if (has_alternative && is_intact(run, lineage[i])) last_covered = multiple;
    }
  }
};

/// Removes what is older than `newest` and is unfinished, or neither retained nor pinned. If the
/// store cannot say which those are, it removes nothing.
inline void remove_older(const any_store& run, version newest, const retention& rule) {
  auto older = begun_checkpoints(run);
  std::erase_if(older, [&](version at) { return at >= newest; });
  auto complete = older;
  std::erase_if(complete, [&](version at) { return !is_complete(run, at); });
  complete.push_back(newest);
  const auto kept = rule.choose(run, complete, history::of(run));
  for (const auto at : older) {
    if (kept.contains(at)) continue;
    if (std::ranges::count(complete, at) > 0 && !try_mark_for_deletion(run, checkpoint_key(at)))
      continue;
    run.remove(manifest_key(checkpoint_key(at)));
    run.remove(checkpoint_key(at));
  }
}

}  // namespace stint::detail
