#pragma once

#include <functional>
#include <vector>

#include <stint/testing/detail/store_suite.hpp>

namespace stint::testing {

struct named_check {
  const char* name;
  /// Takes an empty store and leaves objects in it. Throws `error` with the promise that it broke.
  std::function<void(const any_store& empty)> run;
};

/// Conformance checks for the author of a store. They throw, and so suit any test framework.
inline std::vector<named_check> store_checks() {
  namespace suite = detail::store_suite;
  return {{"of racing creates exactly one wins, and its bytes stay", suite::race_to_create<8>},
          {"so too if they are large", suite::race_to_create<600'000>},
          {"a second create loses, even with the same bytes", suite::same_bytes_lose},
          {"an empty object is not an absent one", suite::absent_and_empty},
          {"appends add up", suite::appends},
          {"a reader never sees a part of a replace", suite::replaces},
          {"any part of an object can be read", suite::partial_reads},
          {"list and remove keep to what is below a key", suite::lists_and_removes},
          {"a long list is whole", suite::long_lists}};
}

}  // namespace stint::testing
