#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <future>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/checks/state_checks.hpp>
#include <stint/elastic/detail/digests.hpp>
#include <stint/elastic/detail/events/step_clock.hpp>
#include <stint/elastic/detail/membership/voting/assembly.hpp>
#include <stint/job/detail/services.hpp>

namespace stint::detail {

/// Finds silent corruption in one generation. Digests ride on the commit vote, where each rank sees
/// whether any differ, and whether it is the odd one out.
class corruption_detector {
 public:
  corruption_detector(services& job, const generation_view& place, const mesh& ranks)
      : job_{&job}, members_{job.control, place}, ranks_{&ranks} {}

  /// After a restore, of which the newcomers know nothing else.
  void begin(std::int64_t step) const {
    for (auto* each : {&job_->sound.replicas, &job_->sound.arithmetic}) {
      *each = *each < 0 ? step : std::min(*each, step);
    }
    protect_last_sound();
    prepare_digests(*job_->device);
  }

  /// In the background. The state is read-only until `await`.
  void compare_replicas(const state_contents& whole) {
    if (!job_->setup.health.compare_replicas) return;
    auto parts = replicated_parts(whole.blocks, *ranks_);
    await();
    whole_ = &whole;
    has_seen_first_step_ = has_seen_first_step_ || whole.at.step == 1;
    const auto small_digests =
        digests_of_small_values(whole, &state_contents::small_value::committed);
    mine_[small_values] = {{std::hash<std::string>{}(pack(small_digests)), 1}};
    if (std::exchange(compared_, whole.at.step) == whole.at.step || parts.empty()) return;
    std::erase_if(mine_, [](const auto& each) { return each.first.starts_with(replicas); });
    const auto result = std::make_shared<std::promise<histograms>>();
    pending_ = result->get_future();
    if (!thread_) thread_.emplace("stint-digest", std::chrono::years{1});
    thread_->post([result, parts = std::move(parts), device = job_->device] {
      histograms digests;
      try {
        for (const auto& [name, blocks] : parts) {
          digests[replicas + name][digest_of(blocks, *device)] = 1;
        }
      } catch (const std::exception&) {
        digests.clear();  // The training thread finds what is wrong with the device.
      }
      result->set_value(std::move(digests));
    });
  }

  void await() noexcept {
    if (pending_.valid()) mine_.merge(pending_.get());
  }

  /// `result` is complete, and stands still until this returns.
  void cross_check(const_view result, std::int64_t step) {
    await();
    const dims shape{static_cast<std::int64_t>(result.count())};
    const block whole{{"result", result.type(), shape, whole_box(shape)},
                      const_cast<std::byte*>(result.data())};
    const auto digest = digest_of({whole}, *job_->device);
    mine_[fmt::format("{}{} {}", arithmetic, role_in(*ranks_), ++cross_checks_)][digest] = 1;
    cross_checked_ = step;
    if (!std::exchange(job_->sound.is_cross_checked, true) && members_.place().is_coordinator())
      try {
        job_->book.note_cross_checks();
      } catch (const storage_error&) {  // NOLINT(bugprone-empty-catch): this launch knows it.
      }
    protect_last_sound();
  }

  /// For this rank's vote, after `await`.
  const histograms& digests() const { return mine_; }

  /// After the vote. If digests differ, the generation ends, and the next goes back to a checkpoint
  /// from before they last agreed.
  void judge(const histograms& all) {
    mine_.erase(small_values);
    const auto mine = std::exchange(mine_, {});
    if (const auto found = all.find(small_values); found != all.end() && found->second.size() > 1) {
      require_equal_small_values(members_, *whole_, &state_contents::small_value::committed);
    }
    cross_checks_ = 0;
    auto& sound = job_->sound;
    std::optional<std::int64_t> last_good;
    for (const auto& [topic, values] : all) {
      const bool is_replicas = topic.starts_with(replicas);
      if (values.size() == 1 || !(is_replicas || topic.starts_with(arithmetic))) continue;
      const auto step = is_replicas ? sound.replicas : sound.arithmetic;
      last_good = std::min(last_good.value_or(step), step);
    }
    if (last_good) give_way(all, mine, *last_good);
    note_first_agreements(all);
    for (const auto& [topic, values] : mine) {
      if (!all.contains(topic)) continue;
      topic.starts_with(replicas) ? sound.replicas = compared_ : sound.arithmetic = cross_checked_;
    }
    protect_last_sound();
  }

  /// Collective. Each rank tries its own share and its neighbour's, so each share meets two ranks.
  bool blame_non_finite(position share, const std::function<bool(position)>& is_finite,
                        std::int64_t step) {
    const auto next_to = [&](int index, int by) {
      return (index + share.count + by) % share.count;
    };
    std::vector<std::pair<int, int>> mine;  // Who has failed, and at whose share.
    for (const int owner : {share.index, next_to(share.index, 1)}) {
      if (!is_finite({owner, share.count})) mine.emplace_back(share.index, owner);
    }
    std::set<std::pair<int, int>> failures;
    for (const auto& text : members_.agree(pack(mine)).distinct()) {
      for (const auto& each : unpack<decltype(mine)>(text)) failures.insert(each);
    }
    const auto is_alone = [&](const std::pair<int, int>& failure) {
      const auto [who, owner] = failure;
      return !failures.contains({who == owner ? next_to(owner, -1) : owner, owner});
    };
    if (std::ranges::any_of(mine, is_alone)) {
      accuse_self("non_finite", "its gradient is not finite on data for which another rank's is",
                  is_divided());
    }
    if (std::ranges::any_of(failures, is_alone)) {
      throw regroup{"a rank computes gradients that are not finite"};
    }
    const bool tries_again = failures.empty() && std::exchange(retried_, step) != step;
    const auto* verdict = tries_again ? "it does not recur, so the step is computed again"
                                      : "the batch is to blame, so it is skipped";
    warn(fmt::format("the gradient of step {} is not finite; {}", step + 1, verdict));
    return tries_again;
  }

 private:
  static constexpr std::int64_t last_early_step = 64;
  static constexpr const char* replicas = "replicas";
  static constexpr const char* small_values = "small values";
  static constexpr const char* arithmetic = "arithmetic";

  std::int64_t generation() const { return members_.place().generation; }

  /// Replicas that differ before they have ever changed alike do so by the program's design. That
  /// may show only after some steps, if the rate starts at 0 or the first steps are skipped.
  bool is_programs_fault() const {
    return has_seen_first_step_ && compared_ <= last_early_step && first_agreements_.size() < 2;
  }

  void note_first_agreements(const histograms& all) {
    if (!is_programs_fault()) return;
    auto digests = all;
    std::erase_if(digests, [](const auto& each) { return !each.first.starts_with(replicas); });
    if (!digests.empty()) first_agreements_.insert(std::move(digests));
  }

  bool is_divided() const {
    return std::ranges::any_of(ranks_->axes(), [&](const auto& each) {
      return each.size > 1 && is_of_model(*ranks_, each.name);
    });
  }

  /// Cross-checks can be further apart than the checkpoints that are kept.
  void protect_last_sound() const {
    if (job_->sound.is_cross_checked) job_->checkpoints.keep_one_through(job_->sound.arithmetic);
  }

  void warn(const std::string& cause) const {
    job_->events->record_once(members_.place(), {"warning", generation(), {{"cause", cause}}});
  }

  void accuse_self(const char* check, const std::string& evidence, bool is_shared) const {
    auto& desk = job_->health->desk();
    // A wrong number spreads through a replica, so which of its ranks made it is not known.
    desk.handle({check, evidence, is_shared ? remedy::restart : remedy::evict}, true);
    if (desk.verdict() != remedy::ignore) job_->fate->leave(generation(), desk.cause());
  }

  [[noreturn]] void give_way(const histograms& all, const histograms& mine,
                             std::int64_t last_good) const {
    std::optional<std::pair<const char*, std::string>> accusation;
    for (const auto& [topic, own] : mine) {
      const auto& values = all.at(topic);
      const auto digest = own.begin()->first;
      const auto usual = majority_of(values);
      if (!usual || usual == digest) continue;
      accusation = {topic.starts_with(replicas) ? "replicas" : "cross_check",
                    fmt::format("its digest is {:016x}, where {} of {} ranks have {:016x}", digest,
                                values.at(*usual), total_of(values), *usual)};
    }
    if (accusation || members_.place().is_coordinator()) try {
        job_->book.note(command_log::damage{generation(), last_good});
      } catch (const storage_error& problem) {
        job_->fate->leave(generation(),
                          std::string{"corruption cannot be recorded: "} + problem.what());
      }
    if (is_programs_fault()) require_equal_replicas(members_, *whole_, *ranks_, *job_->device);
    const auto entry = job_->sections.begin("an eviction", std::chrono::minutes{2});
    const scope_exit end_section{[&] { job_->sections.end(entry); }};
    if (accusation)
      accuse_self(accusation->first, accusation->second,
                  is_divided() && accusation->first != std::string{replicas});
    throw regroup{
        fmt::format("ranks that should agree have different digests, and last agreed after step {}",
                    last_good)};
  }

  services* job_;
  assembly members_;
  const mesh* ranks_;
  const state_contents* whole_ = nullptr;  ///< That was last compared.
  histograms mine_;
  bool has_seen_first_step_ = false;
  std::set<histograms> first_agreements_;
  std::int64_t compared_ = -1;
  std::int64_t cross_checked_ = 0;
  int cross_checks_ = 0;
  std::int64_t retried_ = -1;
  std::future<histograms> pending_;
  std::optional<serial_executor> thread_;
};

}  // namespace stint::detail
