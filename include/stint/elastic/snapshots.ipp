#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/snapshot/flush.hpp>
#include <stint/elastic/detail/snapshot/loader.hpp>
#include <stint/elastic/detail/snapshot/redundancy.hpp>
#include <stint/elastic/detail/snapshot/replacement_wait.hpp>
#include <stint/elastic/detail/snapshot/writer.hpp>
#include <stint/elastic/snapshots.hpp>

namespace stint::detail {

/// Decides whether a generation takes snapshots, and when: after its restore, and after a step at
/// which one is due and all ranks have secured the last. A commit waits for that only to keep
/// `max_lost_steps`.
class snapshot_component final : public builtin_component, snapshot_tier {
 public:
  static constexpr auto name = "snapshots";

  snapshot_component(job_context& job, snapshot_options setup)
      : job_{&job},
        setup_{with_reachable_memory(std::move(setup))},
        pool_{setup_.snapshot_memory, job.self.local_rank, run_id()},
        transport_{job.rpc, pool_, 2 * job.rules.heartbeat_timeout},
        writer_{pool_, transport_, job.device, job.rules.fingerprint, job.sink()} {
    job.saves.snapshots = this;
    job.snapshot_memory_id = pool_.identity();
    if (setup_.replicate_every > setup_.snapshot_every) {
      job.shared_settings["replicate_every"] = std::to_string(setup_.replicate_every);
    }
  }

  void before_restore(restore_attempt& restore) override {
    transport_.refuse_replicas_before(restore.gen.number());
    restore.tiers[restore_attempt::tier::snapshot] = [this, &restore] { return load(restore); };
  }

  void after_restore(generation_context& context, restored_from /*source*/) override {
    auto& gen = generation_state::of(context);
    replacements_ = {};
    is_on_ = false;
    if (!are_needed(gen)) return;

    const auto& whole = gen.state();
    auto& ranks = gen.ranks();
    const auto& members = gen.members();
    const auto keepers = members.empty() ? std::vector<int>{} : choose_keepers(members);
    const auto target = ranks.scatter("the keepers", targets_for(members, keepers));
    is_tiered_ = target && setup_.replicate_every > setup_.snapshot_every;
    const auto bytes = writer_.prepare(whole, gen.mesh(), target, slots(), gen.view.stop);
    gen.announce(describe(members, keepers, ranks.collect("the snapshots' sizes", bytes)));
    // The last snapshot may have been cut short, so what is safest is a matter of what is there.
    const auto oldest = gen.step() - setup_.max_lost_steps;
    const auto best = best_to_keep(take_inventory(gen, transport_, pool_), oldest, gen.step());
    const auto safest = ranks.broadcast("the snapshot to keep", best).value_or(version{0, oldest});
    is_on_ = true;
    if (gen.healing.is_under_way()) {  // A snapshot would lack the newcomers' shares.
      last_ = {safest, true, safest, safest};
      return;
    }
    last_ = {{gen.number(), gen.step()}, true, is_tiered_ ? whole.at : safest, safest};
    writer_.take(whole, last_);
  }

  void before_vote(generation_context& context, const step_report& /*report*/,
                   step_vote& mine) override {
    if (!is_on_) return;
    auto& gen = generation_state::of(context);
    const auto step = gen.step() + 1;
    const bool is_urgent = step - last_.replicated.step >= setup_.max_lost_steps;
    if (is_urgent && !writer_.is_secured()) {
      const auto section = gen.section("securing a snapshot", job_->rules.hang_timeout);
      gen.blocked += time_taken([&] { await_secured(); });
    }
    const bool is_secured = writer_.is_secured();
    if (is_secured) writer_.check();
    const bool is_due = step - last_.name.step >= setup_.snapshot_every || is_replica_due(step) ||
                        is_first_due(gen);
    if (!is_secured || !is_due || (!is_urgent && job_->saves.defers_snapshot(gen)))
      mine.raw().busy = true;
  }

  void after_update(generation_context& context, const committed_step& step) override {
    if (!is_on_ || !save_policy::takes_snapshot(step.vote)) return;
    auto& gen = generation_state::of(context);
    gen.blocked += time_taken([&] { take(gen, step.vote.is_raised(save_policy::may_depart)); });
  }

  void release_state() noexcept override { writer_.await_copy(); }

 private:
  bool is_on() const override { return is_on_; }
  bool holds_any() const override { return !pool_.inventory().empty(); }
  void await_secured() override { writer_.await_secured(); }
  void discard() override { pool_.discard(); }

  std::optional<std::uint64_t> checksum_of(version at, std::span<const std::byte> chunk) override {
    return writer_.checksums().find(at, chunk);
  }

  void take_now(generation_state& gen) override {
    await_secured();
    gen.ranks().barrier("the last snapshot");
    take(gen, true);
  }

  void write_to_store(version newest_checkpoint) override {
    await_secured();
    flush_snapshots(pool_, job_->stores.checkpoints, newest_checkpoint, job_->sink());
  }

  static snapshot_options with_reachable_memory(snapshot_options setup) {
    setup.snapshot_memory = shared_memory_pool::reachable(setup.snapshot_memory);
    return setup;
  }

  /// A named file can outlast a run directory, and meet another at the same path. It can also hold
  /// the snapshots of a release with another format.
  std::uint64_t run_id() const {
    const auto& path = setup_.snapshot_memory;
    const bool is_named = !path.empty() && !shared_memory_pool::is_lent(path);
    const auto run = is_named ? generation_records{job_->stores.rendezvous}.run_id()
                              : job_->secret + job_->stores.run.locate("");
    return std::hash<std::string>{}(run + " in format " + std::to_string(checkpoint_format));
  }

  std::optional<version> load(restore_attempt& restore) {
    snapshot_loader loader{restore, transport_, pool_};
    if (const auto loaded = loader.load_newest()) return loaded;
    auto& ranks = restore.gen.ranks();
    const auto& timeline = job_->timeline;
    const auto part = loader.newest_incomplete();
    const bool has_part =
        part && part->step > 0 && !timeline.is_abandoned(ranks, *part) &&
        !timeline.has_checkpoint(ranks, [&](version saved) { return saved.step >= part->step; });
    // All of a snapshot may be missing too, unless the run has only just begun or been rolled back.
    if (has_part || restore.gen.number() > timeline.rollbacks().last_generation() + 1) {
      replacements_.wait(restore, has_part);
    }
    return std::nullopt;
  }

  /// Collective. Whether one fault could take a part of the state.
  bool are_needed(generation_state& gen) const {
    if (job_->rules.restart_processes || !gen.can_heal) return true;
    const bool is_on_gpus = !job_->device->is_host();
    if (!gen.is_anything_split && !is_on_gpus) return false;
    const auto& members = gen.members();
    std::set<std::vector<std::string>> mine;
    for (const auto& each : gen.state().blocks) mine.insert(each.split_over);
    const auto splits = gen.ranks().distinct("the splits", std::vector(mine.begin(), mine.end()));
    const auto is_at_risk = [&](const std::vector<std::string>& axes) {
      return is_fragile(axes, gen.mesh(), members);
    };
    return from_coordinator(gen.ranks(), "snapshots are needed", [&] {
      return (is_on_gpus && share_one_fabric(members)) ||
             std::ranges::any_of(splits | std::views::join, is_at_risk);
    });
  }

  /// A host's ranks share its budget. A replica that stays on its host needs none.
  std::vector<std::optional<replica_target>> targets_for(const std::vector<process>& members,
                                                         const std::vector<int>& keepers) const {
    std::map<std::string, int> ranks_on;
    for (const auto& each : members) ++ranks_on[each.host];
    std::vector<std::optional<replica_target>> targets(members.size());
    for (std::size_t rank = 0; rank < keepers.size(); ++rank) {
      const auto& host = members[rank].host;
      const auto& keeper = members[std::size_t(keepers[rank])];
      const auto share = setup_.replica_gbit_per_s * 1e9 / 8 / ranks_on[host];
      targets[rank] = {keeper.rpc_endpoint(), keeper.host != host ? share : 0};
    }
    return targets;
  }

  void take(const generation_state& gen, bool must_replicate) {
    const bool replicates =
        must_replicate || !is_tiered_ || is_first_due(gen) || is_replica_due(gen.step());
    last_ = {gen.state().at, replicates, last_.name, newest_replica()};
    writer_.take(gen.state(), last_);
  }

  bool is_first_due(const generation_state& gen) const {
    return last_.name.generation != gen.number();
  }
  std::size_t slots() const { return is_tiered_ ? 3 : 2; }
  version newest_replica() const { return last_.replicates ? last_.name : last_.replicated; }

  bool is_replica_due(std::int64_t step) const {
    return is_tiered_ && step - newest_replica().step >= setup_.replicate_every;
  }

  /// How much memory the snapshots take, and what they survive.
  event describe(const std::vector<process>& members, const std::vector<int>& keepers,
                 const std::vector<std::size_t>& shares) const {
    std::map<std::string, std::int64_t> by_host;
    std::int64_t fullest = 0;
    for (std::size_t rank = 0; rank < members.size(); ++rank) {
      const auto add_to = [&](const process& holder, std::size_t copies) {
        fullest = std::max(fullest, by_host[holder.host] += std::int64_t(copies * shares[rank]));
      };
      add_to(members[rank], slots());
      if (!keepers.empty()) add_to(members[std::size_t(keepers[rank])], 2);
    }
    const auto& path = setup_.snapshot_memory;
    event news{
        "snapshots", 0, {{"bytes_per_host", fullest}, {"max_lost_steps", setup_.max_lost_steps}}};
    news.fields["owner"] = shared_memory_pool::is_lent(path) ? "the launcher" : path;
    if (path.empty()) news.fields["owner"] = "each process";
    news.fields["replicas"] = by_host.size() > 1 ? "another host" : "another process";
    if (std::ranges::any_of(members, [&](const process& each) {
          return each.where.nvlink_domain != members[0].where.nvlink_domain;
        })) {
      news.fields["replicas"] = "another NVLink domain";
    }
    if (keepers.empty()) news.fields["replicas"] = "none";
    return news;
  }

  job_context* job_;
  snapshot_options setup_;
  shared_memory_pool pool_;
  snapshot_transport transport_;
  snapshot_writer writer_;
  replacement_wait replacements_;
  bool is_on_ = false;
  bool is_tiered_ = false;  ///< Some snapshots get no replica.
  snapshot_writer::request last_;
};

}  // namespace stint::detail

namespace stint::components {

component_list snapshots(const snapshot_options& setup) {
  using detail::snapshot_component;
  return component_list{
      {snapshot_component::name, detail::hook_order::snapshots, [setup](detail::job_context& job) {
         return setup.snapshots ? std::make_shared<snapshot_component>(job, setup) : nullptr;
       }}};
}

}  // namespace stint::components
