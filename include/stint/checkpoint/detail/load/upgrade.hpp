#pragma once

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <stint/checkpoint/changes.hpp>
#include <stint/checkpoint/detail/format/stored_checkpoint.hpp>
#include <stint/checkpoint/detail/load/mismatch.hpp>
#include <stint/core/state.hpp>

// Decides whether a job may resume a checkpoint that differs from it, by its `allowed_changes`.
namespace stint::detail {

inline bool matches_any(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(
      patterns, [&](const auto& each) { return ::fnmatch(each.c_str(), name.c_str(), 0) == 0; });
}

/// Describes the differences that are not allowed. A checkpoint without a fingerprint suits any
/// job.
inline std::string forbidden_differences(fingerprint theirs, fingerprint mine,
                                         const allowed_changes& allowed) {
  if (theirs.empty()) return {};
  const auto may_differ = [&](const auto& each) {
    return matches_any(allowed.fingerprint, each.first);
  };
  std::erase_if(theirs, may_differ);
  std::erase_if(mine, may_differ);
  return differences(theirs, mine);
}

/// Throws `config_error` if the checkpoint's fingerprint is that of another job.
inline void require_own(const manifest& stored, const std::string& path, const fingerprint& mine,
                        const allowed_changes& allowed) {
  const auto others = forbidden_differences(stored.identity, mine, allowed);
  if (others.empty()) return;
  throw config_error{fmt::format(
      "checkpoint {} belongs to another job: {}; if that is meant, name it in --allow-change, "
      "or give a checkpointer no fingerprint",
      path, others)};
}

/// How the data's order has changed. Only entries that both have count, so a new cursor and a
/// checkpoint of release 0.1 pass.
inline std::vector<changed_entry> changes_of_order(const manifest& stored,
                                                   const state_contents& whole) {
  const auto now = whole.data_order();
  auto changes = changed_entries(stored.data_order, now);
  std::erase_if(changes, [&](const changed_entry& each) {
    return !stored.data_order.contains(each.name) || !now.contains(each.name);
  });
  return changes;
}

/// Refuses to resume a cursor in another order of samples. A pattern also allows the entries below
/// it: `data` allows `data.cursor.seed`.
inline void require_same_data(const manifest& stored, const std::string& origin,
                              const state_contents& whole, const allowed_changes& allowed) {
  auto patterns = allowed.fingerprint;
  for (const auto& each : allowed.fingerprint) patterns.push_back(each + ".*");
  std::string causes;
  std::string names;
  for (const auto& [name, before, now] : changes_of_order(stored, whole)) {
    if (matches_any(patterns, name)) continue;
    causes += fmt::format("its {} is {}, not {}; ", name, before, now);
    names += fmt::format("{}{}", names.empty() ? "" : ",", name);
  }
  if (names.empty()) return;
  throw config_error{
      fmt::format("{} was trained on other data, or in another order: {}if that is meant, give "
                  "--allow-change {}, or set a checkpointer's allow_change",
                  origin, causes, names)};
}

/// Maps a checkpoint's tensors onto a state that has since added, dropped or renamed some.
class upgrade {
 public:
  /// `names` are those of all ranks. If null, the checkpoint may have any further tensors. Throws
  /// `config_error` for a difference that is not allowed.
  upgrade(const stored_checkpoint& stored, const std::vector<block>& blocks,
          const std::set<std::string>* names, const allowed_changes& allowed) {
    auto forms = forms_of(stored.contents().shards);
    if (names != nullptr) rename(forms, *names, allowed);
    mismatch found{forms_of(blocks), forms};
    std::erase_if(found.extra, [&](auto& name) { return !names || names->contains(name); });
    const auto is_new = [&](const auto& name) { return matches_any(allowed.new_tensors, name); };
    const auto is_dropped = [&](const auto& name) {
      return matches_any(allowed.dropped_tensors, name);
    };
    // The library's own entries come and go with its releases and with the user's tensors.
    const auto is_reserved = [](const std::string& name) { return name.starts_with("stint."); };
    const auto is_reshaped = [&](const auto& name) { return is_new(name) && is_dropped(name); };
    allow(found.extra, is_dropped, "dropped");
    new_.merge(allow(found.missing, is_new, "new"));
    allow(found.extra, is_reserved, "dropped");
    new_.merge(allow(found.missing, is_reserved, "new"));
    new_.merge(allow(found.misshapen, is_reshaped, "reshaped"));
    found.refuse("checkpoint " + stored.path());
  }

  /// The checkpoint's sources, under the state's names.
  source_finder renaming(source_finder stored) const {
    return [this, find = std::move(stored)](const auto& name, const auto& wanted, auto& found) {
      const auto renamed = stored_names_.find(name);
      find(renamed != stored_names_.end() ? renamed->second : name, wanted, found);
    };
  }

  /// The wanted blocks that the checkpoint supplies. The others get their initial values.
  std::vector<const block*> stored_among(std::vector<const block*> wanted) const {
    std::erase_if(wanted, [&](const block* each) { return new_.contains(each->name); });
    return wanted;
  }

  /// Describes the changes to this rank's tensors, for the `upgrade` event.
  const std::vector<std::string>& changes() const { return changes_; }

 private:
  /// Renames only where that mends a mismatch, so a rename can stay in force for later checkpoints.
  void rename(tensor_forms& forms, const std::set<std::string>& names,
              const allowed_changes& allowed) {
    std::vector<std::string> done;
    for (const auto& [old_name, form] : tensor_forms{forms}) {
      auto name = old_name;
      for (const auto& [from, to] : allowed.renamed) {
        if (const auto at = name.find(from); at != std::string::npos)
          name.replace(at, from.size(), to);
      }
      if (names.contains(old_name) || !names.contains(name) || forms.contains(name)) continue;
      forms.erase(old_name);
      forms[name] = form;
      stored_names_[name] = old_name;
      done.push_back(fmt::format("{}' to '{}", old_name, name));
    }
    note("renamed", done);
  }

  /// Takes the names that pass the test off the list, notes them as changes, and returns them.
  std::set<std::string> allow(std::vector<std::string>& names, auto is_allowed, const char* what) {
    std::vector<std::string> taken;
    std::ranges::copy_if(names, std::back_inserter(taken), is_allowed);
    std::erase_if(names, is_allowed);
    note(what, taken);
    return {taken.begin(), taken.end()};
  }

  void note(const char* what, const std::vector<std::string>& names) {
    if (!names.empty()) changes_.push_back(fmt::format("{} {}", what, name_some(names, 20)));
  }

  std::map<std::string, std::string> stored_names_;  ///< Of those that were renamed.
  std::set<std::string> new_;
  std::vector<std::string> changes_;
};

}  // namespace stint::detail
