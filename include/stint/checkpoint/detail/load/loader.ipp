#include <algorithm>
#include <functional>
#include <map>

#include <stint/checkpoint/detail/load/loader.hpp>
#include <stint/checkpoint/detail/load/restore_plan.hpp>
#include <stint/checkpoint/detail/load/upgrade.hpp>
#include <stint/checkpoint/detail/policy/retention.hpp>
#include <stint/core/detail/packing.hpp>

namespace stint::detail {

/// The implementation of `load_newest`. It tries checkpoints from the newest back, and all ranks
/// move on to the next together if any rank finds damage.
class checkpoint_loader {
 public:
  checkpoint_loader(state_contents& whole, const load_context& context)
      : whole_{&whole},
        context_{&context},
        past_{context.past != nullptr ? *context.past : history::of(context.run)} {}

  std::optional<version> load_newest() {
    std::string first_damage;
    while (const auto at = next_candidate()) {
      const auto damage = try_to_load(*at);
      if (damage.empty()) {
        mark_damaged();
        *whole_->skipped_samples = past_.skipped_in(INT64_MAX);
        return at;
      }
      require_that_all_fall_back(damage);
      damaged_[*at] = damage;
      if (first_damage.empty()) first_damage = damage;
      if (context_->on_event) {
        context_->on_event({"damage", at->generation, {{"step", at->step}, {"cause", damage}}});
      }
    }
    if (first_damage.empty()) return std::nullopt;
    throw damage_error{"no checkpoint is sound, and a run that has one never starts afresh: " +
                       first_damage};
  }

 private:
  /// Ranks that read different files and do not talk would resume at different steps.
  void require_that_all_fall_back(const std::string& damage) const {
    const auto is_part = [](const block& each) { return each.region != whole_box(each.shape); };
    if (context_->exchange || std::ranges::none_of(whole_->blocks, is_part)) return;
    throw damage_error{damage +
                       "; give `restore` an exchange, so that all ranks fall back together"};
  }

  std::string greatest_of_all(const std::string& mine) const {
    return context_->exchange ? std::ranges::max(context_->exchange(mine)) : mine;
  }

  std::optional<version> next_candidate() {
    while (const auto at =
               version_named(greatest_of_all(context_->lists ? newest_untried() : ""))) {
      tried_.insert(*at);
      if (!context_->is_abandoned || !context_->is_abandoned(*at)) return at;
      abandoned_.insert(*at);
    }
    if (abandoned_.empty()) return std::nullopt;
    return abandoned_.extract(*abandoned_.rbegin()).value();
  }

  /// Lists the checkpoints anew each time, since retention may have replaced them.
  std::string newest_untried() const {
    for (auto begun = begun_checkpoints(context_->run); !begun.empty(); begun.pop_back()) {
      const auto at = begun.back();
      if (tried_.contains(at) || past_.abandons(at)) continue;
      if (is_complete(context_->run, at)) return checkpoint_name(at);
    }
    return {};
  }

  /// The damage that any rank met in `action`, or nothing.
  std::string damage_in(const std::function<void()>& action) const {
    std::string damage;
    try {
      action();
    } catch (const damage_error& problem) {
      damage = problem.what();
    }
    return greatest_of_all(damage);
  }

  /// Nothing, and a `cause`, if the store fails on the manifest twice and in between gives an older
  /// one. Any other failure may be an outage, which is no reason to give up a checkpoint.
  std::optional<manifest> manifest_of(version at, std::string& cause) const {
    const auto& run = context_->run;
    try {
      return read_manifest(run, checkpoint_key(at));
    } catch (const storage_error&) {
      const auto is_readable = [&](version other) {
        std::byte first{};
        return other < at && run.read(manifest_key(checkpoint_key(other)), 0, {&first, 1});
      };
      if (std::ranges::none_of(begun_checkpoints(run), is_readable)) throw;
    }
    try {
      return read_manifest(run, checkpoint_key(at));
    } catch (const storage_error& problem) {
      cause = problem.what();
      return std::nullopt;
    }
  }

  /// A manifest that no rank can read is damaged. If some can, it is the store that has failed.
  std::string damage_if_unreadable(const std::string& cause) const {
    const bool can_any_read = !greatest_of_all(cause.empty() ? "readable" : "").empty();
    if (can_any_read && !cause.empty()) throw storage_error{cause};
    return can_any_read ? "" : greatest_of_all(cause);
  }

  std::string try_to_load(version at) const {
    const auto origin = "checkpoint " + context_->run.locate(checkpoint_key(at));
    std::optional<stored_checkpoint> stored;
    std::optional<upgrade> upgraded;
    std::optional<restore_plan> plan;
    wanted_blocks wanted;
    std::string unreadable;
    auto damage = damage_in([&] {
      auto contents = manifest_of(at, unreadable);
      if (!contents) return;
      stored.emplace(context_->run, checkpoint_key(at), *std::move(contents));
      past_.require_for(context_->run, at);
      if (!context_->identity.empty()) {
        require_own(stored->contents(), stored->path(), context_->identity, context_->allowed);
      }
      require_same_data(stored->contents(), origin, *whole_, context_->allowed);
      upgraded.emplace(*stored, whole_->blocks, context_->known_names, context_->allowed);
      wanted = upgraded->stored_among(addresses_of(whole_->blocks.all()));
      plan.emplace(wanted, upgraded->renaming(stored->sources()), origin);
      if (!plan->gaps().empty()) throw config_error{origin + " lacks " + name_some(plan->gaps())};
    });
    if (damage.empty()) damage = damage_if_unreadable(unreadable);
    if (!damage.empty()) return damage;
    if (!context_->allowed.new_tensors.empty() &&
        !greatest_of_all(wanted.size() < whole_->blocks.size() ? "new" : "").empty()) {
      context_->initialise();
    }
    whole_->invalidate();
    const auto read = [&](const wanted_blocks& share) {
      if (share != wanted) plan.emplace(share, upgraded->renaming(stored->sources()), origin);
      damage = damage_in([&] { plan->execute(context_->device); });
      return damage.empty();
    };
    context_->read_once(wanted, read);
    if (damage.empty() && context_->known_names != nullptr)
      log_changes(stored->contents(), *upgraded);
    return damage;
  }

  void log_changes(const manifest& stored, const upgrade& upgraded) const {
    std::set<std::string> changes;
    for (const auto& text : context_->exchange(pack(upgraded.changes()))) {
      for (auto& each : unpack<std::vector<std::string>>(text)) changes.insert(std::move(each));
    }
    const auto add = [&](const std::vector<changed_entry>& entries) {
      for (const auto& [name, before, now] : entries) {
        changes.insert(fmt::format("{} from {} to {}", name, before, now));
      }
    };
    if (!stored.identity.empty()) add(changed_entries(stored.identity, context_->identity));
    if (!stored.settings.empty()) add(changed_entries(stored.settings, context_->settings));
    add(changes_of_order(stored, *whole_));
    if (changes.empty()) return;
    std::string text;
    for (const auto& each : changes) text += (text.empty() ? "" : "; ") + each;
    context_->on_event(
        {"upgrade", stored.at.generation, {{"step", stored.at.step}, {"changes", text}}});
  }

  /// Marks the damaged checkpoints for retention. It is called only after a restore has worked, so
  /// that a fault of this process is not blamed on the files.
  void mark_damaged() const {
    if (!context_->lists) return;
    for (const auto& [at, cause] : damaged_) {
      try {
        if (!is_complete(context_->run, at) || context_->run.size(damage_note_key(at))) continue;
        context_->run.create(damage_note_key(at), bytes_of(cause + "\n"));
      } catch (const error&) {  // NOLINT(bugprone-empty-catch): it may be read-only, or keyless.
      }
    }
  }

  state_contents* whole_;
  const load_context* context_;
  history past_;
  std::set<version> tried_;
  std::set<version> abandoned_;
  std::map<version, std::string> damaged_;
};

std::optional<version> load_newest(state_contents& whole, const load_context& context) {
  return checkpoint_loader{whole, context}.load_newest();
}

}  // namespace stint::detail
