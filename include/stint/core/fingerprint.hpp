#pragma once

#include <map>
#include <string>
#include <vector>

namespace stint {

/// Named values, such as a seed, that tell one job from another. Ranks and checkpoints whose
/// fingerprints differ are kept apart.
using fingerprint = std::map<std::string, std::string>;

namespace detail {

struct changed_entry {
  std::string name;
  std::string before;
  std::string now;
};

/// The entries in which two fingerprints differ, by name. An absent entry reads "unset".
inline std::vector<changed_entry> changed_entries(fingerprint before, fingerprint now) {
  for (const auto& [name, value] : before) now.emplace(name, "unset");
  std::vector<changed_entry> changes;
  for (const auto& [name, value] : now) {
    const auto& old = before.emplace(name, "unset").first->second;
    if (old != value) changes.push_back({name, old, value});
  }
  return changes;
}

/// The same for an error message, such as "its seed is 2, not 1". Empty if they are equal.
inline std::string differences(const fingerprint& theirs, const fingerprint& mine) {
  std::string text;
  for (const auto& [name, their_value, my_value] : changed_entries(theirs, mine)) {
    text.append(text.empty() ? "its " : "; its ").append(name);
    text.append(" is ").append(their_value).append(", not ").append(my_value);
  }
  return text;
}

}  // namespace detail
}  // namespace stint
