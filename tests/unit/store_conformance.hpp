#pragma once

#include <algorithm>
#include <atomic>
#include <string>
#include <vector>

#include "support.hpp"

// What every store must do. A `Place` is an empty place, whose `store()` opens it:
//
//   TEST_CASE_TEMPLATE_INVOKE(store_conformance, test::scratch_dir);
namespace test {

using stint::detail::bytes_of;
using stint::detail::read_text;

/// Bytes of every value, in which any shift shows.
inline std::string pattern(std::size_t size, std::uint32_t seed = 1) {
  std::string text(size, '\0');
  for (auto& byte : text) {
    seed = seed * 1664525U + 1013904223U;
    byte = static_cast<char>(seed >> 24U);
  }
  return text;
}

/// Compares here, so that a failure does not print megabytes.
inline bool holds(const stint::any_store& store, const std::string& key, const std::string& text) {
  return read_text(store, key) == text;
}

class store_checks {
 public:
  explicit store_checks(stint::any_store store) : store_{std::move(store)} {}

  void racing_creates(std::size_t size) const {
    for (int race = 0; race < 5; ++race) {
      const auto key = "deep/folder/" + std::to_string(race);
      std::atomic<int> winners = 0;
      std::atomic<std::uint32_t> winner = 0;
      on_ranks(6, [&](int rank) {
        const auto seed = static_cast<std::uint32_t>(rank);
        if (!store_.create(key, bytes_of(pattern(size, seed)))) return;
        ++winners;
        winner = seed;
      });
      CHECK(winners == 1);
      CHECK(holds(store_, key, pattern(size, winner)));
    }
    CHECK(store_.list("") == names{"deep"});
  }

  void same_bytes_lose() const {
    CHECK(store_.create("key", bytes_of("same")));
    CHECK_FALSE(store_.create("key", bytes_of("same")));
  }

  void absent_and_empty() const {
    CHECK_FALSE(store_.size("a/key"));
    CHECK_FALSE(store_.read("a/key", 0, {}));
    CHECK(store_.list("a").empty());
    store_.remove("a/key");
    CHECK(store_.create("a/key", {}));
    CHECK(store_.size("a/key") == 0U);
    CHECK(read_text(store_, "a/key") == "");
  }

  void appends() const {
    std::string all;
    for (const std::size_t size : {4U, 0U, 5000U, 1'200'000U, 3U}) {
      store_.append("log", bytes_of(pattern(size)));
      all += pattern(size);
      CHECK(holds(store_, "log", all));
    }
    store_.replace("log", bytes_of("one "));
    store_.append("log", bytes_of("two"));
    CHECK(read_text(store_, "log") == "one two");
    CHECK(read_text(store_, "log", 3) == "two");
  }

  void replaces() const {
    const std::vector<std::string> versions{pattern(700'000, 1), pattern(9, 2), pattern(9000, 3)};
    store_.replace("beat", bytes_of(versions[0]));
    std::atomic<int> torn = 0;
    on_ranks(3, [&](int rank) {
      for (int round = 0; round < 8; ++round) {
        store_.replace("beat", bytes_of(versions[static_cast<std::size_t>(rank + round) % 3]));
        if (std::ranges::count(versions, part("beat", 0, 800'000)) == 0) ++torn;
      }
    });
    CHECK(torn == 0);
    store_.replace("beat", bytes_of("last"));
    CHECK(read_text(store_, "beat") == "last");
  }

  void partial_reads() const {
    const auto text = pattern(3'000'001);
    REQUIRE(store_.create("large", bytes_of(text)));
    CHECK(store_.size("large") == text.size());
    for (const std::size_t offset : {0U, 4095U, 4096U, 528'383U, 528'384U, 3'000'000U}) {
      for (const std::size_t count : {0U, 1U, 2U, 2'200'000U}) {
        CAPTURE(offset);
        CAPTURE(count);
        CHECK((part("large", offset, count) == text.substr(offset, count)));
      }
    }
    CHECK(part("large", text.size(), 1).empty());
    CHECK(part("large", text.size() + 7, 1).empty());
  }

  void lists_and_removes() const {
    for (const auto* key :
         {"a/x/1", "a/x/2/deep", "a/x.json", "a/x0", "a/w", "a-b", "a0", "ab/c"}) {
      store_.create(key, bytes_of(pattern(5000)));
    }
    CHECK(store_.list("") == names{"a", "a-b", "a0", "ab"});
    CHECK(store_.list("a") == names{"w", "x", "x.json", "x0"});
    store_.remove("a/x");
    store_.remove("a/w");
    CHECK(store_.list("a") == names{"x.json", "x0"});
    store_.remove("a");
    CHECK(store_.list("") == names{"a-b", "a0", "ab"});
    for (const auto* key : {"a-b", "a0", "ab/c"}) CHECK(holds(store_, key, pattern(5000)));
    CHECK(store_.create("a/w", bytes_of("again")));
  }

  void long_lists() const {
    names all;
    for (int number = 1000; number < 1600; ++number) all.push_back(std::to_string(number));
    on_ranks(8, [&](int rank) {
      for (auto at = static_cast<std::size_t>(rank); at < all.size(); at += 8) {
        store_.replace("many/" + all[at], {});
      }
    });
    for (const auto* key : {"many.json", "many0"}) store_.create(key, {});
    CHECK(store_.list("many") == all);
    CHECK(store_.list("") == names{"many", "many.json", "many0"});
  }

 private:
  using names = std::vector<std::string>;

  std::string part(const std::string& key, std::uint64_t offset, std::size_t count) const {
    std::string text(count, '\0');
    text.resize(store_.read(key, offset, std::as_writable_bytes(std::span{text})).value());
    return text;
  }

  stint::any_store store_;
};

}  // namespace test

TEST_CASE_TEMPLATE_DEFINE("it is a store:", Place, store_conformance) {
  const Place place;
  const test::store_checks check{place.store()};
  SUBCASE("of racing creates exactly one wins, and its bytes stay") { check.racing_creates(8); }
  SUBCASE("so too if they are large") { check.racing_creates(600'000); }
  SUBCASE("a second create loses, even with the same bytes") { check.same_bytes_lose(); }
  SUBCASE("an empty object is not an absent one") { check.absent_and_empty(); }
  SUBCASE("appends add up") { check.appends(); }
  SUBCASE("a reader never sees a part of a replace") { check.replaces(); }
  SUBCASE("any part of an object can be read") { check.partial_reads(); }
  SUBCASE("list and remove keep to what is below a key") { check.lists_and_removes(); }
  SUBCASE("a long list is whole") { check.long_lists(); }
}
