#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>
#include <memory>
#include <mutex>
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
/// commands. A record is created once and never changes. A claim or a seal holds its author's
/// random id, so reading it back tells who won. Every call may block.
///
/// The records of a generation are pruned once one that is `kept` generations later is sealed. A
/// process that wakes late can then create them again, so after a create it looks for later claims.
class generation_records {
 public:
  using death_check = std::function<bool(const process_mark&)>;

  explicit generation_records(any_store run, death_check is_dead = &process_mark::provably_dead,
                              std::int64_t kept = 16)
      : store_{std::move(run)}, is_dead_{std::move(is_dead)}, kept_{kept} {}

  /// While no record is added, each survey after the first takes two requests.
  survey take_survey(const survey_request& request) const {
    const std::scoped_lock lock{known_->mutex};
    if (auto names = store_.list(folder); names != known_->names) {
      known_->summary = summarise(names);
      known_->sealed.reset();
      known_->names = std::move(names);
    }
    auto found = known_->summary;
    if (!found.newest || found.newest->protocol != protocol_version) return found;
    add_beat(found);
    found.coordinator_dead = is_dead_(found.newest->coordinator.mark);
    if (found.sealed > 0) check_members(request, found);
    if (request.prunes) prune(known_->names, found.sealed - kept_);
    return found;
  }

  /// If the claim wins, returns the members that its generation succeeds, which may be none. The
  /// claims in between are first sealed empty, so that a slow candidate cannot fork history.
  std::optional<member_list> try_claim(const claim& mine) const {
    if (!create_or_recognize(store_, key(mine.generation, "claim"), write_json(mine)))
      return std::nullopt;
    for (const auto generation : generations_with("claim")) {
      if (generation > mine.generation) return std::nullopt;
      if (generation == mine.generation) continue;
      const auto seal_key = key(generation, "seal");
      if (!store_.size(seal_key)) store_.create(seal_key, bytes_of(empty_seal(generation)));
      auto sealed = read_listed<member_list>(seal_key);
      if (!sealed.members.empty())
        return is_finished(generation) ? member_list{} : std::move(sealed);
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
    return create_or_recognize(store_, key(members.generation, "seal"), write_json(members)) &&
           !may_be_pruned(members.generation);
  }

  void record_finish(std::int64_t generation) const {
    if (!is_finished(generation)) store_.create(key(generation, "done"), bytes_of("{}"));
  }

  void beat(beat_record record) const {
    record.nonce = random_bits();
    store_.replace(beat_key, bytes_of(write_json(record)));
  }

  /// The step in the coordinator's last beat. It lags by a heartbeat, and is 0 if there is none.
  version step_of_last_beat() const {
    const auto last = read_beat().second;
    return last ? version{last->generation, last->step} : version{};
  }

  /// A text that keeps changing while a coordinator or a candidate lives.
  std::string sign_of_life() const { return read_beat().first; }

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

  /// Whether the folder has been deleted since that generation was claimed.
  bool are_gone_since(std::int64_t generation) const {
    return !store_.size(key(generation, "claim")) && !may_be_pruned(generation);
  }

  std::int64_t newest_claim() const {
    const auto claimed = generations_with("claim");
    return claimed.empty() ? 0 : claimed.front();
  }

  bool has_successor(std::int64_t generation) const { return newest_claim() > generation; }

 private:
  /// What surveys have read. It holds for as long as the folder lists the same names.
  struct known_records {
    std::mutex mutex;
    std::vector<std::string> names;
    survey summary;
    std::optional<member_list> sealed;
  };

  static constexpr const char* folder = "generations";
  static constexpr const char* beat_key = "generations/beat";
  static constexpr const char* id_key = "generations/run";

  static std::string empty_seal(std::int64_t generation) {
    return write_json(member_list{generation});
  }

  /// The part of a survey that is the same for all readers, and for any beat.
  survey summarise(const std::vector<std::string>& names) const {
    survey found;
    const auto claimed = generations_with("claim", names);
    if (claimed.empty()) return found;
    found.newest = read_listed<claim>(key(claimed.front(), "claim"));
    if (found.newest->protocol != protocol_version) return found;
    for (const auto generation : claimed) {
      const auto size = store_.size(key(generation, "seal"));
      if (!size || *size == empty_seal(generation).size()) continue;
      found.sealed = generation;
      found.finished = is_finished(generation);
      break;
    }
    return found;
  }

  /// The beat's text, and the record unless a crash has torn it: it is replaced without a sync.
  /// Waiting processes poll it, so one of the usual size takes one request.
  std::pair<std::string, std::optional<beat_record>> read_beat() const {
    std::string text;
    try {
      std::array<char, 16 << 10> head;  // NOLINT(*-member-init): only what is read is used.
      const auto size = store_.read(beat_key, 0, std::as_writable_bytes(std::span{head}));
      text.assign(head.data(), size.value_or(0));
      if (size == head.size()) text = read_text(store_, beat_key).value_or("");
      if (!text.empty()) return {text, read_json<beat_record>(text)};
    } catch (const json::exception&) {  // NOLINT(bugprone-empty-catch): torn.
    } catch (const damage_error&) {  // NOLINT(bugprone-empty-catch): torn, in an encrypting store.
    }
    return {text, std::nullopt};
  }

  /// The beat names the present coordinator and the bootstrap relays. Else the claim must do.
  void add_beat(survey& run) const {
    auto [text, last] = read_beat();
    run.beat = std::move(text);
    if (!last || last->generation != run.newest->generation) return;
    run.newest->coordinator = last->coordinator;
    run.bootstrap_relays = last->bootstrap_relays;
  }

  /// Removes a few records of the generations up to `last`, so that the next request is not kept
  /// waiting. Forks stay, since a state of any age may turn up.
  void prune(const std::vector<std::string>& names, std::int64_t last) const try {
    int left = 8;
    for (const auto& name : names) {
      const auto generation = generation_in(name);
      if (generation == 0 || generation > last || name.ends_with(".fork.json")) continue;
      store_.remove(fmt::format("{}/{}", folder, name));
      if (--left == 0) return;
    }
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): the next survey tries again.
  }

  bool may_be_pruned(std::int64_t generation) const { return generation <= newest_claim() - kept_; }

  /// Thousands of processes survey at once, so the member list is read only if it can matter.
  void check_members(const survey_request& request, survey& found) const {
    found.is_member = request.ranked_in == found.sealed;
    const bool might_act = request.last_joined >= found.sealed || found.coordinator_dead ||
                           request.restarts || found.newest->coordinator.id() == request.self.id();
    if (!found.finished && (found.is_member || !might_act)) return;
    auto& sealed = known_->sealed;
    if (!sealed) sealed = read_listed<member_list>(key(found.sealed, "seal"));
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

  /// 0 for a name that is not a generation's record.
  static std::int64_t generation_in(const std::string& name) {
    std::int64_t number = 0;
    std::from_chars(name.data(), name.data() + name.size(), number);
    return name.ends_with(".json") ? std::max<std::int64_t>(number, 0) : 0;
  }

  std::vector<std::int64_t> generations_with(const std::string& record) const {
    return generations_with(record, store_.list(folder));
  }

  /// The generations that have a record of this kind, newest first.
  static std::vector<std::int64_t> generations_with(const std::string& record,
                                                    const std::vector<std::string>& names) {
    const auto ending = "." + record + ".json";
    std::vector<std::int64_t> numbers;
    for (const auto& name : names) {
      if (generation_in(name) > 0 && name.ends_with(ending)) numbers.push_back(generation_in(name));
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
        store_.locate(record_key), problem.what(), store_.locate(folder))};
  }

  /// For a record that was there a moment ago. If it has been pruned since, the caller starts over.
  template <class Record>
  Record read_listed(const std::string& record_key) const {
    auto found = read<Record>(record_key);
    if (!found) throw storage_error{store_.locate(record_key) + " has vanished"};
    return std::move(*found);
  }

  any_store store_;
  death_check is_dead_;
  std::int64_t kept_;
  std::shared_ptr<known_records> known_ = std::make_shared<known_records>();
};

}  // namespace stint::detail
