#include "wrappers_support.hpp"

using namespace test::wrappers;

namespace {

/// A directory that calls a hook after each read.
struct watched_store : stint::directory_store {
  std::function<void()> after_read;

  std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                  std::span<std::byte> into) const {
    const auto got = directory_store::read(key, offset, into);
    after_read();
    return got;
  }
};

}  // namespace

TEST_SUITE_BEGIN("cache");

TEST_CASE("a block is fetched once, by whichever store asks first") {
  const site here;
  const auto text = here.put("data", 3 * block + 7);
  const auto first = here.cached();
  const auto second = here.cached();
  CHECK((part_of(first, "data", block - 1, 2) == text.substr(block - 1, 2)));
  CHECK(first.statistics().fetched_bytes == 2 * block);
  CHECK(holds(second, "data", text));
  CHECK(second.statistics().hit_bytes == 2 * block);
  CHECK(second.statistics().fetched_bytes == block + 7);
  CHECK(second.statistics().bypassed_bytes == 0);
}

TEST_CASE("the cache follows changes that are made behind its back") {
  const site here;
  const auto store = here.cached();
  const auto inner = here.inner();
  for (std::uint32_t round = 0; round < 30; ++round) {
    auto text = noise(100 * kib);
    text[50 * kib] = static_cast<char>(round);
    if (round % 3 == 0) {
      inner.replace("key", bytes_of(text));
    } else {
      inner.remove("key");
      CHECK_FALSE(store.read("key", 0, {}));
      inner.append("key", bytes_of(text));
    }
    CHECK(holds(store, "key", text));
    inner.append("key", bytes_of("more"));
    CHECK(holds(store, "key", text + "more"));
    inner.replace("key", bytes_of(text));
    CHECK(holds(store, "key", text));
  }
}

TEST_CASE("runs that share a cache keep their own bytes, even under equal revisions") {
  const site here;
  auto options = here.cache();
  options.revisions = [](const std::string& /*key*/) { return stint::revision{1000, "same"}; };
  for (const std::uint32_t run : {1U, 2U}) {
    const stint::cached_store store{here.store(std::to_string(run)), options};
    store.create("key", bytes_of(noise(1000, run)));
    CHECK(holds(store, "key", noise(1000, run)));
  }
  CHECK(here.blocks().size() == 2);
}

TEST_CASE("an object that is replaced between two fetches is not mixed") {
  const site here;
  here.put("key", 2 * block, 1);
  int reads = 0;
  const auto replace_once = [&] {
    if (++reads == 1) here.inner().replace("key", bytes_of(noise(2 * block, 2)));
  };
  const stint::cached_store store{watched_store{here.inner(), replace_once}, here.cache()};
  CHECK(holds(store, "key", noise(2 * block, 2)));
  CHECK(here.blocks().empty());
}

TEST_CASE("the cache keeps to its size, and drops what was used longest ago") {
  const site here;
  const auto text = here.put("data", 12 * block);
  const auto store = here.cached(5 * block);
  for (std::size_t index = 1; index < 12; ++index) {
    part_of(store, "data", 0, 1);
    CHECK((part_of(store, "data", index * block, block) == text.substr(index * block, block)));
    std::uintmax_t used = 0;
    for (const auto& file : here.blocks()) used += fs::file_size(file);
    CHECK(used <= 5 * block);
  }
  part_of(store, "data", 10 * block, 2 * block);
  CHECK(store.statistics().fetched_bytes == 12 * block);
  part_of(store, "data", block, 1);
  CHECK(store.statistics().fetched_bytes == 13 * block);
}

TEST_CASE("damaged cache files are fetched again") {
  const site here;
  const auto text = here.put("data", 5 * block);
  const auto store = here.cached();
  CHECK(holds(store, "data", text));
  const auto files = here.blocks();
  REQUIRE(files.size() == 5);
  test::flip_byte(files[0], 100'000);
  fs::resize_file(files[1], 70'000);
  fs::copy_file(files[4], files[2], fs::copy_options::overwrite_existing);
  test::flip_byte(files[0].parent_path() / "ledger", 2);
  CHECK(holds(store, "data", text));
  CHECK(holds(store, "data", text));
  CHECK(store.statistics().fetched_bytes == 8 * block);
  fs::remove_all(here.path("cache"));
  CHECK(holds(store, "data", text));
  CHECK(here.blocks().size() == 5);
}

TEST_CASE("the cache is private, or else unused") {
  const site here;
  const auto text = here.put("data", block);
  const auto store = here.cached();
  CHECK(holds(store, "data", text));
  const auto file = here.blocks().at(0);
  CHECK(fs::status(file).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  CHECK(fs::status(file.parent_path()).permissions() == fs::perms::owner_all);
  fs::permissions(file.parent_path(), fs::perms::all);
  CHECK(holds(store, "data", text));
  CHECK(store.statistics().hit_bytes == 0);
  CHECK(store.statistics().last_problem.c_str() == doctest::Contains{"not private"});
}

TEST_CASE("a failed fetch is the inner store's error, and leaves nothing") {
  const site here;
  here.put("data", block);
  const stint::cached_store store{watched_store{here.inner(), [] { throw storage_error{"503"}; }},
                                  here.cache()};
  CHECK_FAILS(storage_error, "503", read_text(store, "data"));
  CHECK(here.blocks().empty());
}

TEST_CASE("a cache that cannot work is refused") {
  const site here;
  CHECK_FAILS(config_error, "needs a folder", stint::cached_store{here.inner(), {}});
  CHECK_FAILS(config_error, "raise its capacity", here.cached(block));
  CHECK_FAILS(config_error, "cache_options::revisions",
              stint::cached_store{basic_store{here.inner()}, here.cache()});
}

TEST_SUITE_END();
