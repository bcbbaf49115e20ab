#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/random.hpp>
#include <stint/elastic/detail/codec.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// A run's generations as the store holds them. Records are created once and never deleted; each
/// names its author's random id, so reading one back tells who won. Every call may block.
class generation_records {
 public:
  explicit generation_records(any_store run) : store_{std::move(run)} {}

  survey take_survey() const {
    survey found;
    const auto claimed = claimed_generations();
    if (claimed.empty()) return found;
    found.newest = read<claim>(key(claimed.front(), "claim"));
    if (!found.newest || found.newest->protocol != protocol_version) return found;
    found.claimant_dead = found.newest->coordinator.mark.provably_dead();
    found.beat = read_text(store_, beat_key).value_or("");
    for (const auto generation : claimed) {
      auto sealed = read<roster>(key(generation, "seal"));
      if (!sealed || sealed->members.empty()) continue;
      found.finished = is_finished(generation);
      found.members_dead = std::ranges::all_of(
          sealed->members, [](const seat& each) { return each.who.mark.provably_dead(); });
      found.sealed = std::move(sealed);
      break;
    }
    return found;
  }

  /// For the winner, the roster that its generation succeeds, which is empty if there is none.
  /// The claims in between are sealed empty first, so that a slow coordinator cannot fork history.
  std::optional<roster> try_claim(const claim& mine) const {
    if (!create_own(store_, key(mine.generation, "claim"), write_json(mine))) return std::nullopt;
    for (const auto generation : claimed_generations()) {
      if (generation >= mine.generation) continue;
      const auto seal_key = key(generation, "seal");
      if (!store_.size(seal_key)) store_.create(seal_key, bytes_of(write_json(roster{generation})));
      auto sealed = read<roster>(seal_key);
      if (!sealed) throw storage_error{store_.locate(seal_key) + " has vanished"};
      if (!sealed->members.empty()) return is_finished(generation) ? roster{} : std::move(*sealed);
    }
    return roster{};
  }

  bool try_seal(const roster& members) const {
    return create_own(store_, key(members.generation, "seal"), write_json(members));
  }

  void record_finish(std::int64_t generation) const {
    if (!is_finished(generation)) store_.create(key(generation, "done"), bytes_of("{}"));
  }

  void beat() const { store_.replace(beat_key, bytes_of(random_token())); }

  bool has_successor(std::int64_t generation) const {
    const auto claimed = claimed_generations();
    return !claimed.empty() && claimed.front() > generation;
  }

 private:
  static constexpr const char* beat_key = "generations/beat";

  static std::string key(std::int64_t generation, const char* record) {
    return fmt::format("generations/{:08}.{}.json", generation, record);
  }

  bool is_finished(std::int64_t generation) const {
    return store_.size(key(generation, "done")).has_value();
  }

  /// Newest first.
  std::vector<std::int64_t> claimed_generations() const {
    std::vector<std::int64_t> numbers;
    for (const auto& name : store_.list("generations")) {
      std::int64_t number = 0;
      std::from_chars(name.data(), name.data() + name.size(), number);
      if (number > 0 && name.ends_with(".claim.json")) numbers.push_back(number);
    }
    std::ranges::reverse(numbers);
    return numbers;
  }

  template <class Record>
  std::optional<Record> read(const std::string& record_key) const try {
    const auto text = read_text(store_, record_key);
    if (!text) return std::nullopt;
    return read_json<Record>(*text);
  } catch (const json::exception& problem) {
    throw damage_error{fmt::format(
        "{} is damaged ({}); with the job stopped, remove {} to resume from the checkpoints",
        store_.locate(record_key), problem.what(), store_.locate("generations"))};
  }

  any_store store_;
};

}  // namespace stint::detail
