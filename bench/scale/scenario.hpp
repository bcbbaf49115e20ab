#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/checkpointer.hpp>
#include <stint/elastic/detail/snapshot/shared_memory_pool.hpp>

#include "job_process.hpp"
#include "modelled_s3.hpp"
#include "rank_threads.hpp"
#include "reference_job.hpp"
#include "report.hpp"
#include "settings.hpp"

namespace scale {

/// The life of the reference job, phase by phase. Any wrong byte, unexpected tier of recovery or
/// warning ends the benchmark.
class scenario {
  using sequel = job_process::sequel;
  using source = stint::restored_from;

 public:
  /// `on_phase` is given the costs of each.
  scenario(settings given, std::function<void(const json&)> on_phase)
      : given_{std::move(given)}, on_phase_{std::move(on_phase)} {}

  void run_job() {
    launch(given_.ranks);
    restore("start", source::initial_values);
    commit(sequel::nothing);  // The first steps prepare for saves.
    commit(sequel::nothing);
    on_phase_(measure("step", [&] { return commit(sequel::nothing); }));
    on_phase_(measure("snapshot", [&] { return commit(sequel::snapshot); }));
    for (const auto* name : {"first save", "second save", "save with retention"})
      save(name, [&] { return commit(sequel::save); });
    if (stint::list_checkpoints(store_).size() != kept) fail("retention has deleted nothing");

    commit(sequel::snapshot);
    replace_hosts(given_.rack, given_.rack + given_.lost);
    const bool has_replicas =
        job_.kind == parallelism::hsdp || job_.kind == parallelism::replicated;
    restore("heal", has_replicas ? source::peers : source::snapshot);
    commit(sequel::nothing);
    save("finish", [&] { return on_all([](member& each) { each.process->finish(); }); });
    end_hosts(0, size_);

    launch(given_.resume_ranks);
    restore("resume", source::checkpoint);
    end_hosts(0, size_);
  }

  /// A save and a load with `checkpointer`, and no job.
  void run_checkpointers() {
    store_ = modelled_s3{};
    size_ = given_.ranks;
    const stint::version at{1, step_};
    const stint::checkpointer_options setup{
        .timeout = forever, .on_event = check_event, .on_durable = on_durable()};
    threads_.run(0, size_, [&](int rank) {
      auto& self = make_member(rank);
      self.memory.fill(step_);
      self.alone.emplace(store_, setup);
    });
    save("save without a job", [&] {
      return on_all([&](member& each) {
        stint::cpu::stream stream;
        each.alone->save(each.state, each.mesh, at, stream);
        each.alone->flush();
      });
    });
    on_all([](member& each) { each.memory.fill(-1); });
    on_phase_(load("load without a job", [&](member& each) {
      if (each.alone->restore(each.state) != at) fail("another checkpoint was loaded");
    }));
    end_hosts(0, size_);
  }

 private:
  static constexpr std::size_t kept = 2;
  static constexpr stint::seconds forever{24 * 3600};

  struct member {
    member(const reference_job& job, int rank, int size)
        : mesh{rank, size, job.axes()}, memory{job, mesh} {
      memory.add_to(state);
    }

    stint::mesh mesh;
    rank_memory memory;
    stint::state state;
    std::int64_t since = 0;
    std::optional<job_process> process;
    std::optional<stint::checkpointer<stint::cpu>> alone;
  };

  using action = std::function<void(member&)>;

  static void check_event(const stint::event& news) {
    const auto status = news.text("status");
    if (news.name == "warning" || news.name == "rejected" || status == "failed" ||
        status == "skipped")
      fail(fmt::format("an event '{}' {}: {}", news.name, status, news.text("cause")));
  }

  static std::size_t host_of(int rank) { return std::size_t(rank / settings::ranks_per_host); }
  member& at(int rank) { return *members_[std::size_t(rank)]; }

  member& make_member(int rank) {
    return *(members_[std::size_t(rank)] = std::make_unique<member>(job_, rank, size_));
  }

  std::function<void(const stint::checkpoint_info&)> on_durable() {
    return [this](const stint::checkpoint_info& saved) {
      const std::scoped_lock lock{durable_mutex_};
      durable_ = {saved.at.step, rank_meter::current()->now()};
    };
  }

  stint::options options_of(int rank) {
    const auto host = host_of(rank);
    const auto name_of = [&](const char* kind, auto number) {
      return fmt::format("{}{:05}", kind, number);
    };
    stint::options setup;
    setup.ranks = setup.min_ranks = size_;
    setup.axes = job_.axes();
    setup.fan_out = given_.fan_out;
    setup.heartbeat_timeout = setup.hang_timeout = forever;
    setup.checkpoint_every = 1'000'000;  // The scenario asks for each save.
    setup.keep_checkpoints = kept;
    setup.on_durable = on_durable();
    setup.on_event = check_event;
    setup.on_fatal = fail;
    setup.host = name_of("host", host);
    setup.location.nvlink_domain = name_of("rack", rank / given_.rack);
    setup.address = fmt::format("127.1.{}.{}", host / 250, host % 250 + 1);
    setup.local_rank = rank % settings::ranks_per_host;
    setup.local_size = settings::ranks_per_host;
    setup.snapshot_memory = fmt::format("/proc/self/fd/{}", host_memory_[host].get());
    return setup;
  }

  /// Their processes will join the next generation.
  void start_hosts(int first, int end) {
    for (auto host = host_of(first); host < host_of(end); ++host)
      host_memory_[host] = stint::detail::shared_memory_pool::make_memory();
    threads_.run(first, end, [&](int rank) {
      auto& self = make_member(rank);
      self.since = generation_ + 1;
      self.process.emplace(options_of(rank), stint::detail::run_stores{events_, store_, store_});
    });
  }

  void end_hosts(int first, int end) {
    threads_.run(first, end, [&](int rank) { members_[std::size_t(rank)].reset(); });
    for (auto host = host_of(first); host < host_of(end); ++host) host_memory_[host] = {};
  }

  void launch(int size) {
    size_ = size;
    start_hosts(0, size);
  }

  /// The replacements are ready at once, as spares are.
  void replace_hosts(int first, int end) {
    end_hosts(first, end);
    start_hosts(first, end);
  }

  moment on_all(const action& body, const action& afterwards = [](member&) {}) {
    return threads_.run(
        0, size_, [&](int rank) { body(at(rank)); }, [&](int rank) { afterwards(at(rank)); });
  }

  json measure(const std::string& name, const std::function<moment()>& phase) {
    moment end;
    const auto wall = stint::detail::time_taken([&] { end = phase(); });
    auto costs = costs_of(threads_, size_);
    costs["name"] = name;
    costs["wall_s"] = wall.count();
    costs["chain"] = chain_to(end, threads_.phase_start());
    return costs;
  }

  /// A step, and all that it sets off in the background.
  moment commit(sequel wanted) {
    ++step_;
    return on_all([&](member& each) {
      each.process->commit(wanted, [&] { each.memory.fill(step_); });
      each.process->await_snapshot();
      each.process->await_writes();
    });
  }

  void save(const std::string& name, const std::function<moment()>& phase) {
    auto costs = measure(name, phase);
    const std::scoped_lock lock{durable_mutex_};
    if (durable_.first != step_) fail("all ranks have written, but there is no checkpoint");
    costs["modelled_completion_s"] = in_seconds(durable_.second.time - store_.last_shard().time);
    durable_ = {};
    on_phase_(costs);
  }

  /// The chain ends when `body` returns, but the costs include the snapshot that follows a restore.
  json load(const std::string& name, const action& body) {
    std::atomic<std::size_t> checked = 0;
    auto costs = measure(name, [&] {
      return on_all(body, [&](member& each) {
        checked += each.memory.check(step_);
        if (!each.process) return;
        each.process->await_snapshot();
        each.process->await_writes();
      });
    });
    costs["checked_bytes"] = checked.load();
    return costs;
  }

  void restore(const std::string& name, source expected) {
    stint::detail::member_list sealed{++generation_};
    for (int rank = 0; rank < size_; ++rank)
      sealed.members.push_back({at(rank).process->self(), at(rank).since, rank});
    const auto last_tree = std::exchange(
        tree_, std::make_unique<modelled_tree>(sealed, given_.fan_out, threads_.gate()));

    auto costs = load(name, [&](member& each) {
      each.process->join(*tree_, each.mesh.rank());
      const auto found = each.process->restore(each.state, [&] { each.memory.fill(0); });
      if (found == expected && each.process->step() == step_) return;
      throw stint::error{fmt::format("step {} came from {}, and not step {} from {}",
                                     each.process->step(), name_of(found), step_,
                                     name_of(expected))};
    });
    costs["source"] = name_of(expected);
    if (expected == source::peers || expected == source::snapshot) {
      costs["modelled_recovery_s"] =
          given_.regroup_ms / 1e3 + costs["chain"]["modelled_s"].get<double>();
    }
    on_phase_(costs);
  }

  settings given_;
  std::function<void(const json&)> on_phase_;
  reference_job job_ = given_.job();
  int most_ranks_ = std::max(given_.ranks, given_.resume_ranks);

  rank_threads threads_{most_ranks_};
  modelled_s3 store_;
  modelled_s3 events_{true};  ///< No rank waits for the log.
  std::unique_ptr<modelled_tree> tree_;
  std::vector<stint::detail::unique_fd> host_memory_{host_of(most_ranks_)};
  std::vector<std::unique_ptr<member>> members_{std::size_t(most_ranks_)};

  int size_ = 0;
  std::int64_t generation_ = 0;
  std::int64_t step_ = 0;
  std::mutex durable_mutex_;
  std::pair<std::int64_t, moment> durable_;  ///< The step of the newest checkpoint, and since when.
};

}  // namespace scale
