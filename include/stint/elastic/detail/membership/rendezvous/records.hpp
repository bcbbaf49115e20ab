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

/// Reads and writes the records under `generations/`, for the protocol, the launcher and operators'
/// commands. Records are created once and never deleted. A claim or a seal holds its author's
/// random id, so reading it back tells who won. Every call may block.
class generation_records {
 public:
  using death_check = std::function<bool(const process_mark&)>;

  explicit generation_records(any_store run, death_check is_dead = &process_mark::provably_dead)
      : store_{std::move(run)}, is_dead_{std::move(is_dead)} {}

  survey take_survey(const survey_request& request) const {
    survey found;
    const auto claimed = generations_with("claim");
    if (claimed.empty()) return found;
    found.newest = read<claim>(key(claimed.front(), "claim"));
    if (!found.newest || found.newest->protocol != protocol_version) return found;
    read_beat(found);
    found.coordinator_dead = is_dead_(found.newest->coordinator.mark);
    for (const auto generation : claimed) {
      const auto size = store_.size(key(generation, "seal"));
      if (!size || *size == empty_seal(generation).size()) continue;
      found.sealed = generation;
      found.finished = is_finished(generation);
      check_members(request, found);
      break;
    }
    return found;
  }

  /// If the claim wins, returns the members that its generation succeeds, which may be none. The
  /// claims in between are first sealed empty, so that a slow candidate cannot fork history.
  std::optional<member_list> try_claim(const claim& mine) const {
    if (!create_or_recognize(store_, key(mine.generation, "claim"), write_json(mine)))
      return std::nullopt;
    for (const auto generation : generations_with("claim")) {
      if (generation >= mine.generation) continue;
      const auto seal_key = key(generation, "seal");
      if (!store_.size(seal_key)) store_.create(seal_key, bytes_of(empty_seal(generation)));
      auto sealed = read<member_list>(seal_key);
      if (!sealed) throw storage_error{store_.locate(seal_key) + " has vanished"};
      if (!sealed->members.empty())
        return is_finished(generation) ? member_list{} : std::move(*sealed);
    }
    return member_list{};
  }

  /// The members of a generation, or an empty list if its seal cannot be read.
  member_list try_to_read_seal(std::int64_t generation) const try {
    return read<member_list>(key(generation, "seal")).value_or(member_list{});
  } catch (const error&) {
    return {};
  }

  bool try_seal(const member_list& members) const {
    return create_or_recognize(store_, key(members.generation, "seal"), write_json(members));
  }

  void record_finish(std::int64_t generation) const {
    if (!is_finished(generation)) store_.create(key(generation, "done"), bytes_of("{}"));
  }

  void beat(beat_record record) const {
    record.nonce = random_bits();
    store_.replace(beat_key, bytes_of(write_json(record)));
  }

  /// Records that `generation` starts from an older state than its predecessors may have reached.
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

  /// An id that tells this run from any other, even one that had the same path and secret.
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
  static constexpr const char* beat_key = "generations/beat";
  static constexpr const char* id_key = "generations/run";

  static std::string empty_seal(std::int64_t generation) {
    return write_json(member_list{generation});
  }

  /// Reads the beat record, which names the present coordinator and the bootstrap relays. It is
  /// replaced without a sync, so a crash can tear it. The claim alone then has to do.
  void read_beat(survey& run) const try {
    run.beat = read_text(store_, beat_key).value_or("");
    if (run.beat.empty()) return;
    const auto last = read_json<beat_record>(run.beat);
    if (last.generation != run.newest->generation) return;
    run.newest->coordinator = last.coordinator;
    run.bootstrap_relays = last.bootstrap_relays;
  } catch (const json::exception&) {  // NOLINT(bugprone-empty-catch): torn.
  } catch (const damage_error&) {     // NOLINT(bugprone-empty-catch): torn, in an encrypting store.
  }

  /// Thousands of processes survey at once, so the member list is read only if it can matter.
  void check_members(const survey_request& request, survey& found) const {
    found.is_member = request.ranked_in == found.sealed;
    const bool might_act = request.last_joined >= found.sealed || found.coordinator_dead ||
                           request.restarts || found.newest->coordinator.id() == request.self.id();
    if (!found.finished && (found.is_member || !might_act)) return;
    const auto sealed = read<member_list>(key(found.sealed, "seal"));
    if (!sealed) return;
    const auto dead = [&](const member_entry& each) { return is_dead_(each.who.mark); };
    found.is_member = sealed->has_member(request.self.id());
    found.same_launch = std::ranges::any_of(sealed->members, [&](const member_entry& each) {
      return !request.self.launch.empty() && each.who.launch == request.self.launch;
    });
    found.any_member_dead = request.restarts && std::ranges::any_of(sealed->members, dead);
    found.all_members_dead = std::ranges::all_of(sealed->members, dead);
  }

  static std::string key(std::int64_t generation, const char* record) {
    return fmt::format("generations/{:08}.{}.json", generation, record);
  }

  bool is_finished(std::int64_t generation) const {
    return store_.size(key(generation, "done")).has_value();
  }

  /// The generations that have a record of this kind, newest first.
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
  death_check is_dead_;
};

}  // namespace stint::detail
