#pragma once

#include <map>
#include <string>

namespace stint {

/// Named values that tell one job from another.
using fingerprint = std::map<std::string, std::string>;

namespace detail {

/// Such as "its seed is 2, not 1". Empty if they are equal.
inline std::string differences(const fingerprint& theirs, const fingerprint& mine) {
  const auto value_in = [](const fingerprint& values, const std::string& name) {
    const auto found = values.find(name);
    return found == values.end() ? "unset" : found->second;
  };
  auto either = mine;
  either.insert(theirs.begin(), theirs.end());
  std::string text;
  for (const auto& [name, unused] : either) {
    if (value_in(theirs, name) == value_in(mine, name)) continue;
    text.append(text.empty() ? "its " : "; its ").append(name);
    text.append(" is ").append(value_in(theirs, name));
    text.append(", not ").append(value_in(mine, name));
  }
  return text;
}

}  // namespace detail
}  // namespace stint
