#pragma once

#include <stint/testing/store_checks.hpp>

#include "support.hpp"

namespace test {

using stint::detail::bytes_of;
using stint::detail::noise;
using stint::detail::read_text;

/// Compares here, so that a failure does not print megabytes.
inline bool holds(const stint::any_store& store, const std::string& key, const std::string& text) {
  return read_text(store, key) == text;
}

}  // namespace test

// A `Place` is an empty place, whose `store()` opens it.
TEST_CASE_TEMPLATE_DEFINE("it is a store:", Place, store_conformance) {
  const Place place;
  for (const auto& each : stint::testing::store_checks()) {
    SUBCASE(each.name) { CHECK_NOTHROW(each.run(place.store())); }
  }
}
