#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include <stint/store/store.hpp>
#include <stint/testing/detail/assertions.hpp>

namespace stint::detail {

/// Bytes of every value, in which any shift shows.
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

class store_suite {
 public:
  explicit store_suite(any_store empty) : store_{std::move(empty)} {}

  void small_races() const { race_to_create(8); }
  void large_races() const { race_to_create(600'000); }

  void same_bytes_lose() const {
    create("key", "same");
    require_that(!store_.create("key", bytes_of("same")), "create is false for a key that exists");
  }

  void absent_and_empty() const {
    require_that(!store_.size("a/key"), "an absent key has no size");
    require_that(!store_.read("a/key", 0, {}), "reading an absent key gives nothing");
    require_list("a", {});
    store_.remove("a/key");
    create("a/key", "");
    require_contents("a/key", "");
  }

  void appends() const {
    std::string all;
    for (const std::size_t size : {4U, 0U, 5000U, 1'200'000U, 3U}) {
      store_.append("log", bytes_of(noise(size)));
      require_contents("log", all += noise(size));
    }
    store_.replace("log", bytes_of("one "));
    store_.append("log", bytes_of("two"));
    require_contents("log", "one two");
    require_that(part("log", 4, 3) == "two", "what was appended can be read alone");
  }

  void replaces() const {
    const std::vector versions{noise(700'000, 1), noise(9, 2), noise(9000, 3)};
    store_.replace("beat", bytes_of(versions[0]));
    on_threads(3, [&](int writer) {
      for (int round = 0; round < 8; ++round) {
        store_.replace("beat", bytes_of(versions[static_cast<std::size_t>(writer + round) % 3]));
        require_that(std::ranges::count(versions, part("beat", 0, 800'000)) > 0,
                     "replace is atomic");
      }
    });
    store_.replace("beat", bytes_of("last"));
    require_contents("beat", "last");
  }

  void partial_reads() const {
    const auto text = noise(3'000'001);
    create("large", text);
    require_that(store_.size("large") == text.size(), "size gives the bytes that were written");
    for (const std::size_t offset : {0U, 4095U, 4096U, 528'383U, 528'384U, 3'000'000U}) {
      for (const std::size_t count : {0U, 1U, 2U, 2'200'000U}) {
        require_that(part("large", offset, count) == text.substr(offset, count),
                     std::to_string(count) + " bytes can be read at " + std::to_string(offset));
      }
    }
    for (const auto offset : {text.size(), text.size() + 7}) {
      require_that(part("large", offset, 1).empty(), "a read at or past the end gives 0 bytes");
    }
  }

  void lists_and_removes() const {
    for (const auto* key :
         {"a/x/1", "a/x/2/deep", "a/x.json", "a/x0", "a/w", "a-b", "a0", "ab/c"}) {
      create(key, noise(5000));
    }
    require_list("", {"a", "a-b", "a0", "ab"});
    require_list("a", {"w", "x", "x.json", "x0"});
    store_.remove("a/x");
    store_.remove("a/w");
    require_list("a", {"x.json", "x0"});
    store_.remove("a");
    require_list("", {"a-b", "a0", "ab"});
    for (const auto* key : {"a-b", "a0", "ab/c"}) require_contents(key, noise(5000));
    create("a/w", "again");
  }

  void long_lists() const {
    std::vector<std::string> all;
    for (int number = 1000; number < 1600; ++number) all.push_back(std::to_string(number));
    on_threads(8, [&](int writer) {
      for (auto at = static_cast<std::size_t>(writer); at < all.size(); at += 8) {
        store_.replace("many/" + all[at], {});
      }
    });
    for (const auto* key : {"many.json", "many0"}) create(key, "");
    require_list("many", all);
    require_list("", {"many", "many.json", "many0"});
  }

 private:
  void race_to_create(std::size_t size) const {
    for (int race = 0; race < 5; ++race) {
      const auto key = "deep/folder/" + std::to_string(race);
      std::atomic<int> winners = 0;
      std::atomic<std::uint32_t> winner = 0;
      on_threads(6, [&](int rival) {
        const auto seed = static_cast<std::uint32_t>(rival);
        if (!store_.create(key, bytes_of(noise(size, seed)))) return;
        ++winners;
        winner = seed;
      });
      require_that(winners == 1, "one create wins a race, not " + std::to_string(winners));
      require_contents(key, noise(size, winner));
    }
    require_list("", {"deep"});
  }

  void create(const std::string& key, const std::string& text) const {
    require_that(store_.create(key, bytes_of(text)), "the absent key " + key + " can be created");
  }

  void require_contents(const std::string& key, const std::string& text) const {
    require_that(read_text(store_, key) == text, key + " holds what was written to it");
  }

  void require_list(const std::string& key, const std::vector<std::string>& names) const {
    require_that(store_.list(key) == names, "list(\"" + key + "\") gives the " +
                                                std::to_string(names.size()) +
                                                " names directly below, sorted");
  }

  std::string part(const std::string& key, std::uint64_t offset, std::size_t count) const {
    std::string text(count, '\0');
    const auto got = store_.read(key, offset, std::as_writable_bytes(std::span{text}));
    require_that(got.has_value(), key + " is there to be read");
    text.resize(got.value_or(0));
    return text;
  }

  any_store store_;
};

}  // namespace stint::detail
