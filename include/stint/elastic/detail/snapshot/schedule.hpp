#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/snapshot/inventory.hpp>
#include <stint/elastic/detail/snapshot/redundancy.hpp>
#include <stint/elastic/detail/snapshot/writer.hpp>
#include <stint/job/options.hpp>

namespace stint::detail {

/// Decides whether a generation takes snapshots, and when: after its restore, and after a step at
/// which one is due and all ranks have secured the last. A commit waits for that only to keep
/// `max_lost_steps`.
class snapshot_schedule {
 public:
  snapshot_schedule(snapshot_writer& taker, const options& setup)
      : taker_{&taker}, setup_{&setup} {}

  bool is_on() const { return is_on_; }

  /// Collective. Gives the event that tells what the snapshots take, if there are any.
  std::optional<event> begin(assembly& all, const state_contents& whole, const mesh& ranks,
                             bool is_anything_split,
                             const std::function<snapshot_inventory()>& inventory) {
    is_on_ = false;
    const bool is_on_gpus = !taker_->is_state_on_host();
    if (!setup_->snapshots || !(is_anything_split || is_on_gpus || setup_->restart_processes))
      return std::nullopt;
    const bool is_needed = setup_->restart_processes ||
                           (is_on_gpus && share_one_fabric(all.members())) ||
                           is_fragile(whole.blocks, ranks, all.members());
    if (!all.agree(is_needed ? "needed" : "").answers.contains("needed")) return std::nullopt;

    const auto keepers = choose_keepers(all.members());
    std::optional<endpoint> keeper;
    if (!keepers.empty()) keeper = all.member(keepers[std::size_t(ranks.rank())]).rpc_endpoint();
    is_tiered_ = keeper && setup_->replicate_every > setup_->snapshot_every;
    const auto bytes = taker_->prepare(whole, ranks, keeper, slots(), all.place().stop);
    auto news =
        describe(all.members(), keepers, all.agree(std::to_string(bytes)).by_rank(ranks.size()));
    // The last snapshot may have been cut short, so what is safest is a matter of what is there.
    const auto oldest = whole.at.step - setup_->max_lost_steps;
    const auto safest =
        best_to_keep(inventory(), oldest, whole.at.step).value_or(version{0, oldest});
    last_ = {{all.place().generation, whole.at.step}, true, is_tiered_ ? whole.at : safest, safest};
    taker_->take(whole, last_);
    is_on_ = true;
    return news;
  }

  bool must_wait_at(std::int64_t step) const {
    return is_on_ && step - last_.replicated.step >= setup_->max_lost_steps;
  }

  bool is_early(std::int64_t step) const {
    return is_on_ && step - last_.name.step < setup_->snapshot_every &&
           !(is_tiered_ && is_replica_due(step));
  }

  bool is_busy() const {
    if (!is_on_) return false;
    if (!taker_->is_secured()) return true;
    taker_->check();
    return false;
  }

  /// After a step in whose vote no rank was busy.
  void take(const state_contents& whole, bool must_replicate) {
    if (!is_on_) return;
    last_ = {whole.at, must_replicate || !is_tiered_ || is_replica_due(whole.at.step), last_.name,
             newest_replica()};
    taker_->take(whole, last_);
  }

 private:
  std::size_t slots() const { return is_tiered_ ? 3 : 2; }

  version newest_replica() const { return last_.replicates ? last_.name : last_.replicated; }

  bool is_replica_due(std::int64_t step) const {
    return step - newest_replica().step >= setup_->replicate_every;
  }

  event describe(const std::vector<process>& members, const std::vector<int>& keepers,
                 const std::vector<std::string>& shares) const {
    std::map<std::string, std::int64_t> by_host;
    std::int64_t fullest = 0;
    for (std::size_t rank = 0; rank < members.size(); ++rank) {
      const auto add_to = [&](const process& holder, std::size_t copies) {
        const auto bytes = static_cast<std::int64_t>(copies) * std::stoll(shares[rank]);
        fullest = std::max(fullest, by_host[holder.host] += bytes);
      };
      add_to(members[rank], slots());
      if (!keepers.empty()) add_to(members[std::size_t(keepers[rank])], 2);
    }
    const auto& path = setup_->snapshot_memory;
    event news{
        "snapshots", 0, {{"bytes_per_host", fullest}, {"max_lost_steps", setup_->max_lost_steps}}};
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

  snapshot_writer* taker_;
  const options* setup_;
  bool is_on_ = false;
  bool is_tiered_ = false;  ///< Some snapshots get no replica.
  snapshot_writer::order last_;
};

}  // namespace stint::detail
