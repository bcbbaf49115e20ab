#pragma once

#include <concepts>
#include <exception>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/collectives.hpp>
#include <stint/device/cpu.hpp>

namespace stint::detail {

/// A communicator whose calls a job can see. With any other, only `commit` counts as progress, and
/// no mismatch is found.
template <class C>
concept recordable =
    std::derived_from<C, collectives<C, stream_of<C>>> && requires(const C& c) { c.is_busy(); };

/// A generation's communicators by name, and what is done to all of them. The world's name is
/// empty.
template <communicator Communicator>
class group_set {
 public:
  Communicator& world() { return groups_.at(""); }

  /// Null if it has not been made.
  Communicator* find(const std::string& name) {
    const auto found = groups_.find(name);
    return found != groups_.end() ? &found->second : nullptr;
  }

  /// The same for a group of chosen ranks, which cannot change within a generation.
  Communicator* find(const std::string& name, const std::vector<int>& chosen) {
    if (chosen_.try_emplace(name, chosen).first->second == chosen) return find(name);
    throw config_error{"the group '" + name + "' has other ranks in this generation; give the " +
                       "new one a name of its own"};
  }

  template <class... Arguments>
  Communicator& add(const std::string& name, Arguments&&... arguments) {
    return groups_.try_emplace(name, std::forward<Arguments>(arguments)...).first->second;
  }

  /// Collective, for a group that the world's bootstrap has not planned.
  Communicator split(const planned_split& plan) {
    if constexpr (requires { world().split(0, 0, plan.settings); }) {
      return world().split(plan.color, plan.place.index, plan.settings);
    } else {
      return world().split(plan.color, plan.place.index);
    }
  }

  void wait() {
    for (auto& [name, each] : groups_) each.wait();
  }

  /// Waits for all calls, and for the stream.
  void wait(stream_of<Communicator>& on) {
    constexpr bool has_family = requires { world().wait(on); };
    // First, since then this thread usually sleeps only once.
    if constexpr (!has_family || std::same_as<typename Communicator::device_type, cpu>)
      on.synchronize();
    wait();
    if constexpr (has_family) world().wait(on);
  }

  /// Returns once no call uses the caller's memory, or throws `fatal_error`.
  void abort() {
    // All at once, since one communicator's abort can wait for another's.
    for (auto& [name, each] : groups_) each.abort();
    for (auto& [name, each] : groups_) try {
        each.wait();
      } catch (const fatal_error&) {
        throw;
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has been aborted.
      }
  }

  /// A busy group has given no result yet, and waiting for it could deadlock.
  bool has_idle_group_failed() try {
    for (auto& [name, each] : groups_) {
      if (!each.is_busy()) each.wait();
    }
    return false;
  } catch (const error&) {
    return true;  // The communicator keeps its failure for `commit`.
  }

  /// Gives what names a busy group. Any thread may call that, while no group is being added.
  std::function<std::optional<std::string>()> probe() const {
    return [this]() -> std::optional<std::string> {
      for ([[maybe_unused]] const auto& [name, each] : groups_) {
        if constexpr (recordable<Communicator>) {
          if (each.is_busy()) return name;
        }
      }
      return std::nullopt;
    };
  }

 private:
  std::map<std::string, Communicator> groups_;
  std::map<std::string, std::vector<int>> chosen_;
};

}  // namespace stint::detail
