#include <random>
#include <set>

#include "wrappers_support.hpp"

using namespace test::wrappers;

namespace {

/// A directory that asks for pieces as a multipart upload might: odd sizes, at once, and twice.
struct multipart_store : stint::directory_store {
  bool create_from(const std::string& key, std::uint64_t size, const stint::piece_maker& produce,
                   stint::readers who) const {
    constexpr std::size_t part = 70'001;
    std::vector<std::byte> whole(size);
    test::on_ranks(static_cast<int>((size + part - 1) / part), [&](int index) {
      const auto at = static_cast<std::size_t>(index) * part;
      const auto place = std::span{whole}.subspan(at, std::min(part, size - at));
      produce(at, place.first(std::min<std::size_t>(place.size(), 33)));
      produce(at, place);
    });
    return create(key, whole, who);
  }
};

}  // namespace

TEST_SUITE_BEGIN("encryption");

TEST_CASE("every length and range comes back, however the inner store takes its pieces") {
  const site here;
  const std::vector<stint::any_store> inners{here.inner(), basic_store{here.inner()},
                                             multipart_store{here.inner()}};
  std::mt19937 random{1};
  for (const auto& inner : inners) {
    const stint::encrypted_store store{inner, here.key()};
    for (const auto size : {std::size_t{1}, chunk - 1, chunk, chunk + 1, 5 * chunk}) {
      const auto text = noise(size);
      store.remove("key");
      REQUIRE(store.create("key", bytes_of(text)));
      CHECK(holds(store, "key", text));
      for (int round = 0; round < 20; ++round) {
        const auto offset = random() % size;
        const auto count = random() % (3 * chunk);
        CHECK((part_of(store, "key", offset, count) == text.substr(offset, count)));
      }
    }
  }
}

TEST_CASE("bytes are encrypted only once they have arrived") {
  const site here;
  const auto text = noise(17 * kib * kib);
  std::string arriving(text.size(), '\0');
  std::size_t arrived = 0;
  REQUIRE(here.encrypted().create_streaming("key", bytes_of(arriving), [&](std::size_t count) {
    text.copy(&arriving[arrived], count - arrived, arrived);
    arrived = count;
  }));
  CHECK(holds(here.encrypted(), "key", text));
}

TEST_CASE("equal chunks never look alike") {
  const site here;
  const std::string zeros(2 * chunk, '\0');
  std::set<std::string> seen;
  for (const auto* key : {"a", "a", "b", "checkpoints/1/a"}) {
    here.encrypted().replace(key, bytes_of(zeros));
    for (const auto at : {header, header + stride}) seen.insert(here.stored(key).substr(at, 16));
  }
  CHECK(seen.size() == 8);
}

TEST_CASE("tampering is refused by its cause") {
  const site here;
  const auto store = here.encrypted();
  const std::string key = "checkpoints/1/a";
  const auto text = noise(3 * chunk);
  store.create(key, bytes_of(text));
  const auto earlier = here.stored(key);
  for (const auto* each : {"checkpoints/1/a", "checkpoints/1/b", "checkpoints/2/a"}) {
    store.replace(each, bytes_of(text));
  }
  const auto original = here.stored(key);
  const auto refused = [&](const char* cause, const std::function<void(std::string&)>& change) {
    CAPTURE(cause);
    REQUIRE(holds(store, key, text));
    here.tamper(key, change);
    CHECK_FAILS(damage_error, cause, read_text(here.encrypted(), key));
    CHECK_FAILS(damage_error, cause, read_text(store, key));
    here.inner().replace(key, bytes_of(original));
  };
  const auto chunk_from = [&](const std::string& other, std::size_t index) {
    return [=](std::string& bytes) {
      bytes.replace(header + stride, stride, other, header + index * stride, stride);
    };
  };
  refused("in chunk 1", [](auto& bytes) { bytes[header + stride + 9] ^= 1; });
  refused("in chunk 2", [](auto& bytes) { bytes.back() ^= 1; });
  refused("in chunk 1", chunk_from(original, 0));
  refused("in chunk 1", chunk_from(earlier, 1));
  refused("in chunk 1", chunk_from(here.stored("checkpoints/1/b"), 1));
  refused("in chunk 1", chunk_from(here.stored("checkpoints/2/a"), 1));
  refused("another name", [&](auto& bytes) { bytes = here.stored("checkpoints/1/b"); });
  refused("another checkpoint", [&](auto& bytes) { bytes = here.stored("checkpoints/2/a"); });
  for (const auto size : {original.size() - 1, header + 2 * stride, header, header - 1}) {
    refused("truncated", [&](auto& bytes) { bytes.resize(size); });
  }
  refused("extended", [](auto& bytes) { bytes += 'x'; });
  refused("extended", [](auto& bytes) { bytes += bytes.substr(header, stride); });
  refused("not encrypted", [&](auto& bytes) { bytes = text; });
  refused("not encrypted", [](auto& bytes) { bytes.clear(); });
  for (std::size_t at = 0; at < header; ++at) {
    refused("altered", [&](auto& bytes) { bytes[at] ^= 1; });
  }

  SUBCASE("also by a reader that has the header already") {
    REQUIRE(holds(store, key, text));
    here.inner().append(key, bytes_of("x"));
    CHECK_FAILS(damage_error, "extended", part_of(store, key, 2 * chunk, chunk));
  }
  SUBCASE("a whole checkpoint under another's name") {
    store.remove("checkpoints/1");
    fs::rename(here.path("run/checkpoints/2"), here.path("run/checkpoints/1"));
    CHECK_FAILS(damage_error, "made for another folder", read_text(store, key));
  }
  SUBCASE("a later format is no damage") {
    here.tamper(key, [](auto& bytes) { bytes.replace(8, 4, "\x02\x00\xFD\xFF", 4); });
    CHECK_FAILS(config_error, "format 2", read_text(store, key));
  }
  SUBCASE("a damaged or lost data key is no wrong key") {
    test::flip_byte(here.path("run/checkpoints/1/stint-keys/1"), 60);
    CHECK_FAILS(damage_error, "checksum", read_text(here.encrypted(), key));
    here.inner().remove("checkpoints/1/stint-keys");
    CHECK_FAILS(damage_error, "lost its data key", read_text(here.encrypted(), key));
  }
}

TEST_CASE("a log outlives an append that is cut short anywhere") {
  const site here;
  const auto store = here.encrypted();
  for (std::size_t lost = 1; lost < 36 + 4; ++lost) {
    store.remove("log");
    store.append("log", bytes_of("one "));
    store.append("log", bytes_of("two "));
    here.tamper("log", [&](auto& bytes) { bytes.resize(bytes.size() - lost); });
    CHECK(read_text(store, "log") == "one ");
    store.append("log", bytes_of("three"));
    CHECK(read_text(store, "log") == "one three");
  }
  here.inner().append("log", bytes_of(std::string(5000, '\0')));
  here.encrypted().append("log", bytes_of(" four"));
  CHECK(read_text(store, "log") == "one three four");
}

TEST_CASE("a log's records cannot be altered, swapped or taken from its middle") {
  const site here;
  const auto store = here.encrypted();
  for (const auto* word : {"one", "two", "six"}) store.append("log", bytes_of(word));
  constexpr std::size_t record = 36 + 3;
  const auto original = here.stored("log");
  const auto refused = [&](const std::function<void(std::string&)>& change) {
    here.tamper("log", change);
    CHECK_FAILS(damage_error, "in the record at byte", read_text(store, "log"));
    here.inner().replace("log", bytes_of(original));
  };
  for (auto at = header; at < original.size(); ++at) refused([&](auto& bytes) { bytes[at] ^= 1; });
  refused([](auto& bytes) { bytes.erase(header + record, record); });
  refused([&](auto& bytes) { bytes.replace(header, record, original, header + record, record); });
  refused([](auto& bytes) { bytes += "a plain line\n"; });
}

TEST_CASE("the data keys are out of the user's reach, and follow their folder") {
  const site here;
  const auto store = here.encrypted();
  store.create("checkpoints/1/a", bytes_of("first"));
  CHECK(store.list("checkpoints/1") == std::vector<std::string>{"a"});
  CHECK_FAILS(config_error, "data keys", store.remove("checkpoints/1/stint-keys"));
  CHECK_FAILS(config_error, "data keys", store.replace("stint-keys/1", {}));
  here.inner().remove("checkpoints/1");
  store.create("checkpoints/1/a", bytes_of("second"));
  CHECK(read_text(here.encrypted(), "checkpoints/1/a") == "second");
}

TEST_SUITE_END();
