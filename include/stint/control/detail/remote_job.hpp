#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include <stint/elastic/detail/membership/rendezvous/records.hpp>
#include <stint/elastic/detail/run_markers.hpp>
#include <stint/elastic/detail/run_stores.hpp>
#include <stint/elastic/store_options.hpp>
#include <stint/metrics/event_log.hpp>
#include <stint/net/detail/rpc_channel.hpp>
#include <stint/store/open.hpp>

namespace stint::detail {

/// A run as an operator's command sees it: its records, whether it is alive, and a way to its
/// ranks.
class remote_job {
 public:
  remote_job(store_options given, seconds timeout)
      : setup_{std::move(given)},
        timeout_{timeout},
        run_{setup_.run_store ? *setup_.run_store : open(setup_.run_dir)},
        rendezvous_{setup_.rendezvous.empty() ? run_ : open(setup_.rendezvous)},
        records_{rendezvous_} {}

  const any_store& run() const { return run_; }
  const any_store& rendezvous() const { return rendezvous_; }
  run_markers markers() const { return run_markers{rendezvous_}; }
  instant deadline() const { return deadline_after(timeout_); }

  any_store checkpoints() const {
    const auto store = setup_.checkpoint_dir.empty() ? run_ : open(setup_.checkpoint_dir);
    return setup_.wrap_checkpoints ? setup_.wrap_checkpoints(store) : store;
  }

  survey look() const {
    auto found = records_.take_survey({.last_joined = INT64_MAX});
    if (found.newest && found.newest->protocol != protocol_version) {
      throw config_error{
          fmt::format("the job speaks protocol version {} and this program version {}",
                      found.newest->protocol, protocol_version)};
    }
    return found;
  }

  std::int64_t newest_generation() const {
    const auto now = look();
    return now.newest ? now.newest->generation : 0;
  }

  member_list members() const { return records_.try_to_read_seal(look().sealed); }

  /// Of the members and the spares, sorted.
  std::vector<std::string> hosts() const {
    const auto sealed = members();
    std::set<std::string> names;
    for (const auto& each : sealed.members) names.insert(each.who.host);
    for (const auto& each : sealed.spares) names.insert(each.host);
    return {names.begin(), names.end()};
  }

  /// The coordinator, once it answers. Nothing if the job is not running.
  std::optional<process> find_coordinator() {
    const auto first = look();
    if (has_ended(first)) return std::nullopt;
    const auto silence_ends = deadline_after(seconds{first.newest->heartbeat_timeout / 2});
    for (auto now = first; !has_ended(now); now = look()) {
      std::string problem = "it has died";
      if (!now.coordinator_dead) try {
          ask(now.newest->coordinator, rpc_service::ping, {}, seconds{2});
          return now.newest->coordinator;
        } catch (const regroup& failure) {
          problem = failure.what();
        }
      const bool beats_on = !now.coordinator_dead && now.beat != first.beat &&
                            now.newest->coordinator.id() == first.newest->coordinator.id();
      if (beats_on || clock::now() > silence_ends) {
        if (now.beat == first.beat && !is_any_member_seen_alive()) break;
        throw config_error{fmt::format(
            "the job is alive, but its coordinator, process {} on {} at {}, cannot be reached "
            "({}); "
            "check the secret, that this command is of the job's release, and that the job's "
            "--address is one that this host can reach",
            now.newest->coordinator.mark.pid, now.newest->coordinator.host,
            now.newest->coordinator.control.ip, problem)};
      }
      std::this_thread::sleep_for(seconds{0.2});
    }
    return std::nullopt;
  }

  void require_running() {
    if (!find_coordinator()) throw not_running();
  }

  /// How long a job whose processes are gone is given to get new ones. Those that cannot prove the
  /// old ones dead claim only after three heartbeat timeouts.
  static seconds restart_timeout(const survey& now) {
    return seconds{now.newest ? 4 * now.newest->heartbeat_timeout : 0};
  }

  /// False if the job has finished, or has no coordinator again within `restart_timeout`.
  bool await_restart(instant deadline) {
    const auto limit = deadline_after(restart_timeout(look()));
    while (!find_coordinator()) {
      if (look().finished || clock::now() > limit) return false;
      if (clock::now() > deadline) {
        throw error{"the job's processes are gone, and may yet be replaced; the command lapses"};
      }
      std::this_thread::sleep_for(seconds{0.1});
    }
    return true;
  }

  /// By its records alone.
  bool shows_life() const {
    const auto first = look();
    if (has_ended(first)) return false;
    if (is_any_member_seen_alive()) return true;
    for (const auto deadline = deadline_after(seconds{first.newest->heartbeat_timeout});
         clock::now() < deadline; std::this_thread::sleep_for(seconds{0.1})) {
      if (const auto now = look(); now.beat != first.beat) return !has_ended(now);
    }
    return false;
  }

  static bool has_ended(const survey& now) {
    if (!now.newest || (now.finished && now.sealed == now.newest->generation)) return true;
    return now.coordinator_dead && (now.sealed == 0 || now.finished || now.all_members_dead);
  }

  config_error not_running() const {
    const auto now = look();
    const auto* why = now.finished ? "it has finished" : "its processes are gone";
    if (!now.newest) why = "it has no generation there; if it has a --rendezvous, give that too";
    return config_error{fmt::format("the job in {} is not running: {}", run_.locate(""), why)};
  }

  /// Throws `regroup` if there is no answer. Threads may call at once after `connect`.
  std::string ask(const process& who, rpc_service service, std::string request, seconds limit) {
    connect();
    return rpc_->ask(who.rpc_endpoint(), service, std::move(request), limit);
  }

  void connect() {
    if (rpc_) return;
    if (setup_.secret_file.empty() && !rendezvous_.size("secret")) {
      throw config_error{"the job has a secret of its own; give it with --secret-file"};
    }
    rpc_.emplace(random_bits() | 1U, "127.0.0.1", job_secret(rendezvous_, setup_.secret_file),
                 [](const auto&, const auto&) {});
  }

  void log(const event& news) const {
    event_log events{run_};
    events.record(news);
    events.flush(seconds{10});
  }

 private:
  any_store open(const std::string& location) const {
    return open_store(location, setup_.stores, store_check::exists);
  }

  /// As a frozen one is, which could wake with what it holds.
  bool is_any_member_seen_alive() const {
    const auto here = process_mark::of_self().pid_namespace;
    return std::ranges::any_of(members().members, [&](const member_entry& each) {
      return each.who.mark.pid_namespace == here && !each.who.mark.provably_dead();
    });
  }

  store_options setup_;
  seconds timeout_;
  any_store run_;
  any_store rendezvous_;
  generation_records records_;
  std::optional<rpc_channel> rpc_;
};

}  // namespace stint::detail
