#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <string>
#include <vector>

#include <stint/store/store.hpp>
#include <stint/testing/detail/assertions.hpp>

namespace stint::detail {

/// Pseudo-random test data, in which any shift or swap of bytes shows.
inline std::string noise(std::size_t size, std::uint32_t seed = 1) {
  std::string text(size, '\0');
  for (auto& byte : text) {
    seed = seed * 1664525U + 1013904223U;
    byte = static_cast<char>(seed >> 24U);
  }
  return text;
}

/// Runs `body(0)` to `body(count - 1)` at once, each on a thread, and rethrows the first failure.
inline void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::future<void>> all;
  all.reserve(static_cast<std::size_t>(count));
  for (int each = 0; each < count; ++each)
    all.push_back(std::async(std::launch::async, body, each));
  for (auto& each : all) each.get();
}

// The checks behind `testing::store_checks`, which names each. Every check takes an empty store.
namespace store_suite {

inline void create(const any_store& store, const std::string& key, const std::string& text) {
  require_that(store.create(key, bytes_of(text)), "the absent key " + key + " can be created");
}

inline void require_contents(const any_store& store, const std::string& key,
                             const std::string& text) {
  require_that(read_text(store, key) == text, key + " holds what was written to it");
}

inline void require_list(const any_store& store, const std::string& key,
                         const std::vector<std::string>& names) {
  require_that(store.list(key) == names, "list(\"" + key + "\") gives the " +
                                             std::to_string(names.size()) +
                                             " names directly below, sorted");
}

inline std::string part(const any_store& store, const std::string& key, std::uint64_t offset,
                        std::size_t count) {
  std::string text(count, '\0');
  const auto got = store.read(key, offset, std::as_writable_bytes(std::span{text}));
  require_that(got.has_value(), key + " is there to be read");
  text.resize(got.value_or(0));
  return text;
}

template <std::size_t Size>
void race_to_create(const any_store& store) {
  for (int race = 0; race < 5; ++race) {
    const auto key = "deep/folder/" + std::to_string(race);
    std::atomic<int> winners = 0;
    std::atomic<std::uint32_t> winner = 0;
    on_threads(6, [&](int rival) {
      const auto seed = static_cast<std::uint32_t>(rival);
      if (!store.create(key, bytes_of(noise(Size, seed)))) return;
      ++winners;
      winner = seed;
    });
    require_that(winners == 1, "one create wins a race, not " + std::to_string(winners));
    require_contents(store, key, noise(Size, winner));
  }
  require_list(store, "", {"deep"});
}

inline void same_bytes_lose(const any_store& store) {
  create(store, "key", "same");
  require_that(!store.create("key", bytes_of("same")), "create is false for a key that exists");
}

inline void absent_and_empty(const any_store& store) {
  require_that(!store.size("a/key"), "an absent key has no size");
  require_that(!store.read("a/key", 0, {}), "reading an absent key gives nothing");
  require_list(store, "a", {});
  store.remove("a/key");
  create(store, "a/key", "");
  require_contents(store, "a/key", "");
}

inline void appends(const any_store& store) {
  std::string all;
  for (const std::size_t size : {4U, 0U, 5000U, 1'200'000U, 3U}) {
    store.append("log", bytes_of(noise(size)));
    require_contents(store, "log", all += noise(size));
  }
  store.replace("log", bytes_of("one "));
  store.append("log", bytes_of("two"));
  require_contents(store, "log", "one two");
  require_that(part(store, "log", 4, 3) == "two", "what was appended can be read alone");
}

inline void replaces(const any_store& store) {
  const std::vector versions{noise(700'000, 1), noise(9, 2), noise(9000, 3)};
  store.replace("beat", bytes_of(versions[0]));
  on_threads(3, [&](int writer) {
    for (int round = 0; round < 8; ++round) {
      store.replace("beat", bytes_of(versions[static_cast<std::size_t>(writer + round) % 3]));
      require_that(std::ranges::count(versions, part(store, "beat", 0, 800'000)) > 0,
                   "replace is atomic");
    }
  });
  store.replace("beat", bytes_of("last"));
  require_contents(store, "beat", "last");
}

inline void partial_reads(const any_store& store) {
  const auto text = noise(3'000'001);
  create(store, "large", text);
  require_that(store.size("large") == text.size(), "size gives the bytes that were written");
  for (const std::size_t offset : {0U, 4095U, 4096U, 528'383U, 528'384U, 3'000'000U}) {
    for (const std::size_t count : {0U, 1U, 2U, 2'200'000U}) {
      require_that(part(store, "large", offset, count) == text.substr(offset, count),
                   std::to_string(count) + " bytes can be read at " + std::to_string(offset));
    }
  }
  for (const auto offset : {text.size(), text.size() + 7}) {
    require_that(part(store, "large", offset, 1).empty(),
                 "a read at or past the end gives 0 bytes");
  }
}

inline void lists_and_removes(const any_store& store) {
  for (const auto* key : {"a/x/1", "a/x/2/deep", "a/x.json", "a/x0", "a/w", "a-b", "a0", "ab/c"}) {
    create(store, key, noise(5000));
  }
  require_list(store, "", {"a", "a-b", "a0", "ab"});
  require_list(store, "a", {"w", "x", "x.json", "x0"});
  store.remove("a/x");
  store.remove("a/w");
  require_list(store, "a", {"x.json", "x0"});
  store.remove("a");
  require_list(store, "", {"a-b", "a0", "ab"});
  for (const auto* key : {"a-b", "a0", "ab/c"}) require_contents(store, key, noise(5000));
  create(store, "a/w", "again");
}

inline void long_lists(const any_store& store) {
  std::vector<std::string> all;
  for (int number = 1000; number < 1600; ++number) all.push_back(std::to_string(number));
  on_threads(8, [&](int writer) {
    for (auto at = static_cast<std::size_t>(writer); at < all.size(); at += 8) {
      store.replace("many/" + all[at], {});
    }
  });
  for (const auto* key : {"many.json", "many0"}) create(store, key, "");
  require_list(store, "many", all);
  require_list(store, "", {"many", "many.json", "many0"});
}

}  // namespace store_suite
}  // namespace stint::detail
