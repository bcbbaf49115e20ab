#include <atomic>

#include "support.hpp"

using stint::detail::bytes_of;
using stint::detail::read_text;

TEST_SUITE_BEGIN("store");

TEST_CASE("of racing creates exactly one wins, and its bytes stay") {
  const test::scratch_dir dir;
  const auto store = dir.store();
  for (int race = 0; race < 10; ++race) {
    const auto key = "deep/folder/" + std::to_string(race);
    std::atomic<int> winners = 0;
    std::atomic<int> winner = -1;
    test::on_ranks(8, [&](int rank) {
      if (!store.create(key, bytes_of(std::to_string(rank)))) return;
      ++winners;
      winner = rank;
    });
    CHECK(winners == 1);
    CHECK(read_text(store, key) == std::to_string(winner));
  }
  CHECK(std::ranges::distance(std::filesystem::directory_iterator{dir.path("deep/folder")}) == 10);
}

TEST_CASE("objects can be appended to, replaced, listed and removed") {
  const test::scratch_dir dir;
  const stint::any_store store = dir.store();
  CHECK_FALSE(store.size("a/log"));
  CHECK(store.list("a").empty());
  store.append("a/log", bytes_of("one "));
  store.append("a/log", bytes_of("two"));
  store.replace("a/beat", bytes_of("1"));
  store.replace("a/beat", bytes_of("2"));
  CHECK(read_text(store, "a/log") == "one two");
  CHECK(read_text(store, "a/log", 3) == "two");
  CHECK(read_text(store, "a/beat") == "2");
  CHECK(store.list("a") == std::vector<std::string>{"beat", "log"});
  store.remove("a");
  CHECK(store.list("").empty());
}

TEST_CASE("a large object arrives whole, aligned or not") {
  const test::scratch_dir dir;
  const stint::buffer<std::uint8_t> data{stint::cpu{}, (std::size_t{20} << 20U) + 77};
  for (std::size_t i = 0; auto& byte : data) byte = static_cast<std::uint8_t>(i++ % 251);
  for (const std::size_t skip : {0U, 1U}) {
    const auto bytes = std::as_bytes(std::span{data}).subspan(skip);
    REQUIRE(dir.store().create(std::to_string(skip), bytes));
    CHECK(std::ranges::equal(bytes_of(read_text(dir.store(), std::to_string(skip)).value_or("")),
                             bytes));
  }
}

TEST_CASE("a secret is for its owner alone") {
  const test::scratch_dir dir;
  dir.store().create("secret", bytes_of("x"), stint::readers::owner);
  using std::filesystem::perms;
  CHECK(std::filesystem::status(dir.path("secret")).permissions() ==
        (perms::owner_read | perms::owner_write));
}

TEST_CASE("a path that cannot be a store is refused by name") {
  const test::scratch_dir dir;
  dir.store().create("file", {});
  CHECK_FAILS(stint::config_error, "not writable",
              stint::directory_store::writable(dir.path("file/x")));
  CHECK_FAILS(stint::config_error, "s3://", stint::directory_store{"s3://bucket"});
  CHECK_FAILS(stint::config_error, "leads out", dir.store().size("../x"));
  CHECK_FAILS(stint::storage_error, "Not a directory", dir.store().list("file"));
}

TEST_SUITE_END();
