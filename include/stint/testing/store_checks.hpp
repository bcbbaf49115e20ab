#pragma once

#include <functional>
#include <vector>

#include <stint/testing/detail/store_trial.hpp>

namespace stint::testing {

struct named_check {
  const char* name;
  /// Takes an empty store and leaves objects in it. Throws `error` with the promise that it broke.
  std::function<void(const any_store& empty)> run;
};

/// What every store must do. They suit any test framework.
inline std::vector<named_check> store_checks() {
  using suite = detail::store_suite;
  const auto of = [](void (suite::*check)() const) {
    return [check](const any_store& empty) { (suite{empty}.*check)(); };
  };
  return {{"of racing creates exactly one wins, and its bytes stay", of(&suite::small_races)},
          {"so too if they are large", of(&suite::large_races)},
          {"a second create loses, even with the same bytes", of(&suite::same_bytes_lose)},
          {"an empty object is not an absent one", of(&suite::absent_and_empty)},
          {"appends add up", of(&suite::appends)},
          {"a reader never sees a part of a replace", of(&suite::replaces)},
          {"any part of an object can be read", of(&suite::partial_reads)},
          {"list and remove keep to what is below a key", of(&suite::lists_and_removes)},
          {"a long list is whole", of(&suite::long_lists)}};
}

}  // namespace stint::testing
