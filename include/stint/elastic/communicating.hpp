#pragma once

#include <functional>
#include <string>
#include <vector>

namespace stint {

/// An update that calls collectives between its writes to the state, as Muon's does. `commit`
/// copies what it overwrites, runs it before the deciding vote, and puts the copy back after a
/// fault or an exception.
struct communicating {
  /// It may be cut short, or be run on garbage, and is then run again when the step is repeated. So
  /// all that it must not do twice is in the state.
  std::function<void()> update;
  /// The tensors that `update` changes, by name or by a pattern such as `momentum.*`. Empty means
  /// all. A change of another is refused.
  std::vector<std::string> overwrites{};
  /// A plain update that follows once the step counts. What only this changes needs no copy.
  std::function<void()> then{};
};

}  // namespace stint
