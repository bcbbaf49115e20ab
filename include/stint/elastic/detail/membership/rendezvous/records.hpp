#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/json.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/core/version.hpp>
#include <stint/elastic/detail/membership/codec.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// A run's generations as the store holds them. Records are created once and never deleted; each
/// names its author's random id, so reading one back tells who won. Every call may block.
class generation_records {
 public:
  using death_test = std::function<bool(const process_mark&)>;

  explicit generation_records(any_store run, death_test is_dead = &process_mark::provably_dead)
      : store_{std::move(run)}, is_dead_{std::move(is_dead)} {}

  survey take_survey(const survey_request& asker) const {
    survey found;
    const auto claimed = generations_with("claim");
    if (claimed.empty()) return found;
    found.newest = read<claim>(key(claimed.front(), "claim"));
    if (!found.newest || found.newest->protocol != protocol_version) return found;
    found.beat = read_beat();
    follow_beat(found);
    found.coordinator_dead = is_dead_(found.newest->coordinator.mark);
    for (const auto generation : claimed) {
      const auto size = store_.size(key(generation, "seal"));
      if (!size || *size == void_seal(generation).size()) continue;
      found.sealed = generation;
      found.finished = is_finished(generation);
      relate(asker, found);
      break;
    }
    return found;
  }

  /// For the winner, the roster that its generation succeeds, which is empty if there is none.
  /// The claims in between are sealed empty first, so that a slow coordinator cannot fork history.
  std::optional<member_list> try_claim(const claim& mine) const {
    if (!create_own(store_, key(mine.generation, "claim"), write_json(mine))) return std::nullopt;
    for (const auto generation : generations_with("claim")) {
      if (generation >= mine.generation) continue;
      const auto seal_key = key(generation, "seal");
      if (!store_.size(seal_key)) store_.create(seal_key, bytes_of(void_seal(generation)));
      auto sealed = read<member_list>(seal_key);
      if (!sealed) throw storage_error{store_.locate(seal_key) + " has vanished"};
      if (!sealed->members.empty())
        return is_finished(generation) ? member_list{} : std::move(*sealed);
    }
    return member_list{};
  }

  /// Empty if it cannot be read.
  member_list try_to_read_seal(std::int64_t generation) const try {
    return read<member_list>(key(generation, "seal")).value_or(member_list{});
  } catch (const error&) {
    return {};
  }

  bool try_seal(const member_list& members) const {
    return create_own(store_, key(members.generation, "seal"), write_json(members));
  }

  void record_finish(std::int64_t generation) const {
    if (!is_finished(generation)) store_.create(key(generation, "done"), bytes_of("{}"));
  }

  void beat(beat_record sign) const {
    sign.nonce = random_bits();
    store_.replace(beat_key, bytes_of(write_json(sign)));
  }

  /// For a generation that starts from an older state than its predecessors may have reached.
  void record_fork(std::int64_t generation, version from) const {
    store_.create(key(generation, "fork"), bytes_of(write_json(from)));
  }

  /// Whether some later generation went on from an earlier state.
  bool is_abandoned(version state) const {
    return std::ranges::any_of(generations_with("fork"), [&](std::int64_t generation) {
      return generation > state.generation &&
             read<version>(key(generation, "fork")).value_or(state) < state;
    });
  }

  /// Tells this run from any other, even one that had the same path and secret.
  std::string run_id() const {
    if (!store_.size(id_key)) store_.create(id_key, bytes_of(random_token()));
    return read_text(store_, id_key).value_or("");
  }

  /// Records are never deleted, so a claim that was there is missing only if its folder is gone.
  bool has_claim(std::int64_t generation) const {
    return store_.size(key(generation, "claim")).has_value();
  }

  std::int64_t newest_claim() const {
    const auto claimed = generations_with("claim");
    return claimed.empty() ? 0 : claimed.front();
  }

  bool has_successor(std::int64_t generation) const { return newest_claim() > generation; }

 private:
  /// It is replaced without a sync, so a crash can tear it, which an encrypting store notices.
  std::string read_beat() const try {
    return read_text(store_, beat_key).value_or("");
  } catch (const damage_error&) {
    return {};
  }

  static constexpr const char* beat_key = "generations/beat";
  static constexpr const char* id_key = "generations/run";

  static std::string void_seal(std::int64_t generation) {
    return write_json(member_list{generation});
  }

  /// A claimant that is left without a rank hands its generation over.
  static void follow_beat(survey& run) try {
    if (run.beat.empty()) return;
    const auto last = read_json<beat_record>(run.beat);
    if (last.generation != run.newest->generation) return;
    run.newest->coordinator = last.coordinator;
    run.bootstrap_relays = last.bootstrap_relays;
  } catch (const json::exception&) {  // NOLINT(bugprone-empty-catch): beats are not durable.
  }

  /// Thousands of processes survey at once, so the roster is read only if it can matter.
  void relate(const survey_request& asker, survey& found) const {
    found.is_member = asker.seated_in == found.sealed;
    const bool might_act = asker.greeted >= found.sealed || found.coordinator_dead ||
                           asker.restarts || found.newest->coordinator.id() == asker.self.id();
    if (!found.finished && (found.is_member || !might_act)) return;
    const auto sealed = read<member_list>(key(found.sealed, "seal"));
    if (!sealed) return;
    const auto dead = [&](const member_entry& each) { return is_dead_(each.who.mark); };
    found.is_member = sealed->has_member(asker.self.id());
    found.same_launch = std::ranges::any_of(sealed->members, [&](const member_entry& each) {
      return !asker.self.launch.empty() && each.who.launch == asker.self.launch;
    });
    found.any_member_dead = asker.restarts && std::ranges::any_of(sealed->members, dead);
    found.all_members_dead = std::ranges::all_of(sealed->members, dead);
  }

  static std::string key(std::int64_t generation, const char* record) {
    return fmt::format("generations/{:08}.{}.json", generation, record);
  }

  bool is_finished(std::int64_t generation) const {
    return store_.size(key(generation, "done")).has_value();
  }

  /// Newest first.
  std::vector<std::int64_t> generations_with(const std::string& record) const {
    const auto ending = "." + record + ".json";
    std::vector<std::int64_t> numbers;
    for (const auto& name : store_.list("generations")) {
      std::int64_t number = 0;
      std::from_chars(name.data(), name.data() + name.size(), number);
      if (number > 0 && name.ends_with(ending)) numbers.push_back(number);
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
  death_test is_dead_;
};

}  // namespace stint::detail
