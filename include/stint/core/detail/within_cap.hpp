#pragma once

#include <functional>

namespace stint::detail {

/// Makes a change unless `count` of them would then exceed `cap`, and says whether it did.
///
/// It needs no lock, although many may try at once. Each counts again after its change and takes it
/// back if there are too many, and the last to keep one has seen all the others.
inline bool change_within_cap(int cap, const std::function<int()>& count,
                              const std::function<void()>& change,
                              const std::function<void()>& undo) {
  if (count() >= cap) return false;
  change();
  if (count() <= cap) return true;
  undo();
  return false;
}

}  // namespace stint::detail
