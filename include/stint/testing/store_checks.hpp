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
  using trial = detail::store_trial;
  const auto of = [](void (trial::*check)() const) {
    return [check](const any_store& empty) { (trial{empty}.*check)(); };
  };
  return {{"of racing creates exactly one wins, and its bytes stay", of(&trial::small_races)},
          {"so too if they are large", of(&trial::large_races)},
          {"a second create loses, even with the same bytes", of(&trial::same_bytes_lose)},
          {"an empty object is not an absent one", of(&trial::absent_and_empty)},
          {"appends add up", of(&trial::appends)},
          {"a reader never sees a part of a replace", of(&trial::replaces)},
          {"any part of an object can be read", of(&trial::partial_reads)},
          {"list and remove keep to what is below a key", of(&trial::lists_and_removes)},
          {"a long list is whole", of(&trial::long_lists)}};
}

}  // namespace stint::testing
