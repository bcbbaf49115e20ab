#pragma once

#include <functional>

namespace stint {

/// Makes a change of which at most `cap` may be in force, such as draining a node, and returns
/// whether it did. `count` says how many are in force now.
///
/// Many processes may try at once without a lock. Each counts again after its change and calls
/// `undo` if there are too many, so the last process to keep its change has seen all the others.
inline bool change_within_cap(int cap, const std::function<int()>& count,
                              const std::function<void()>& change,
                              const std::function<void()>& undo) {
  if (count() >= cap) return false;
  change();
  if (count() <= cap) return true;
  undo();
  return false;
}

}  // namespace stint
