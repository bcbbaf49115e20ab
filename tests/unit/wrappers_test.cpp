#include <sys/resource.h>

#include <numeric>
#include <random>
#include <set>

#include <stint/store/cached.hpp>
#include <stint/store/encrypted.hpp>

#include "store_conformance.hpp"

namespace fs = std::filesystem;
using stint::config_error;
using stint::damage_error;
using stint::storage_error;
using test::bytes_of;
using test::holds;
using test::noise;
using test::read_text;

namespace {

constexpr std::size_t kib = 1024;
constexpr std::size_t block = 256 * kib;
constexpr std::size_t header = 80;
constexpr std::size_t chunk = 64 * kib;
constexpr std::size_t stride = chunk + 16;

std::string part_of(const stint::any_store& store, const std::string& key, std::uint64_t offset,
                    std::size_t count) {
  std::string text(count, '\0');
  text.resize(store.read(key, offset, std::as_writable_bytes(std::span{text})).value());
  return text;
}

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

/// A directory with none of the optional abilities, that gives URLs.
struct basic_store : stint::directory_store {
  void create_streaming() const = delete;
  void create_from() const = delete;
  std::string locate(const std::string& key) const {
    return std::string{"test:/"}.append(directory_store::locate(key));
  }
};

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

struct site : test::scratch_dir {
  stint::directory_store inner() const { return scratch_dir::store("run"); }

  stint::wrapping_key key(char digit = 'a') const {
    const std::string name{'k', digit};
    scratch_dir::store().replace(name, bytes_of(std::string(64, digit)));
    return stint::wrapping_key::from_file(path(name));
  }

  stint::encrypted_store encrypted(char digit = 'a') const { return {inner(), key(digit)}; }

  stint::cache_options cache(std::uint64_t capacity = 64 * block) const {
    return {.folder = path("cache"), .capacity = capacity, .block_bytes = block, .smallest = 0};
  }

  stint::cached_store cached(std::uint64_t capacity = 64 * block) const {
    return {inner(), cache(capacity)};
  }

  /// Some file systems give a new file no revision for a moment.
  std::string put(const std::string& name, std::size_t size, std::uint32_t seed = 1) const {
    auto text = noise(size, seed);
    inner().replace(name, bytes_of(text));
    settle(name);
    return text;
  }

  void settle(const std::string& name) const {
    while (!stint::file_revisions(inner())(name)) std::this_thread::sleep_for(stint::seconds{0.05});
  }

  std::vector<fs::path> blocks() const {
    std::vector<fs::path> files;
    for (const auto& each : fs::recursive_directory_iterator{path("cache")}) {
      if (each.is_regular_file() && each.path().filename() != "ledger") files.push_back(each);
    }
    return files;
  }

  std::string stored(const std::string& name) const { return read_text(inner(), name).value(); }

  void tamper(const std::string& name, const std::function<void(std::string&)>& change) const {
    auto bytes = stored(name);
    change(bytes);
    inner().replace(name, bytes_of(bytes));
  }
};

struct cached_place : site {
  stint::any_store store() const { return cached(6 * block); }
};

struct encrypted_place : site {
  stint::any_store store() const { return encrypted(); }
};

struct stacked_place : site {
  stint::any_store store() const { return stint::encrypted_store{cached(), key()}; }
};

struct stacked_the_other_way : site {
  stint::any_store store() const { return stint::cached_store{encrypted(), cache()}; }
};

/// One rank's share of a vector whose elements tell their position and the step.
struct model {
  static constexpr std::int64_t length = 300'000;

  model(int rank, int size) : ranks{rank, size} {
    state.add("weights", values, {{length}, range, {"data"}});
  }

  std::vector<std::int64_t> expected_at(std::int64_t step) const {
    auto expected = values;
    std::iota(expected.begin(), expected.end(), range.begin + step * length);
    return expected;
  }

  stint::mesh ranks;
  stint::flat_range range = ranks.along("data").share_of(length);
  std::vector<std::int64_t> values =
      std::vector<std::int64_t>(static_cast<std::size_t>(range.end - range.begin));
  stint::state state;
};

/// Each rank opens the store for itself.
void save(const std::function<stint::any_store()>& open, std::int64_t step) {
  const std::vector stores{open(), open(), open()};
  test::on_ranks(3, [&](int rank) {
    model mine{rank, 3};
    std::ranges::copy(mine.expected_at(step), mine.values.begin());
    stint::cpu::stream stream;
    stint::checkpointer<stint::cpu> saver{stores[static_cast<std::size_t>(rank)], {.keep = 2}};
    saver.save(mine.state, mine.ranks, {1, step}, stream);
    saver.flush();
  });
}

std::int64_t restore(const stint::any_store& run, const stint::checkpointer_options& options = {}) {
  model mine{0, 1};
  const auto step = stint::checkpointer<stint::cpu>{run, options}.restore(mine.state).value().step;
  CHECK((mine.values == mine.expected_at(step)));
  return step;
}

std::string in_checkpoint(int step, const char* name) {
  return std::string{"checkpoints/gen-00000001-step-00000000000"}
      .append(std::to_string(step))
      .append(name);
}

constexpr const char* shard = "/shard-00002-model-00001-of-00001.safetensors";

}  // namespace

TEST_SUITE_BEGIN("wrappers");

TEST_CASE_TEMPLATE_INVOKE(store_conformance, cached_place, encrypted_place, stacked_place,
                          stacked_the_other_way);

TEST_CASE("an object is made from pieces, or not at all") {
  const site here;
  const auto text = noise(41 * kib * kib + 5);
  const auto copy = [&](std::uint64_t offset, std::span<std::byte> into) {
    std::ranges::copy(bytes_of(text).subspan(offset, into.size()), into.begin());
  };
  const auto fail_late = [&](std::uint64_t offset, std::span<std::byte> into) {
    if (offset + into.size() == text.size()) throw storage_error{"no more"};
  };
  const std::vector<stint::any_store> stores{here.inner(), basic_store{here.inner()}};
  for (const auto& store : stores) {
    CHECK_FAILS(storage_error, "no more", store.create_from("key", text.size(), fail_late));
    CHECK(store.list("").empty());
    CHECK(store.create_from("key", text.size(), copy));
    CHECK_FALSE(store.create_from("key", 3, copy));
    CHECK(holds(store, "key", text));
    store.remove("key");
  }
}

TEST_CASE("a write that fails among the pieces fails the create") {
  const site here;
  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_FSIZE, &usual) == 0);
  const rlimit tight{9 * kib * kib, usual.rlim_max};
  REQUIRE(::setrlimit(RLIMIT_FSIZE, &tight) == 0);
  const stint::detail::scope_exit lift{[&] { ::setrlimit(RLIMIT_FSIZE, &usual); }};
  CHECK_FAILS(storage_error, "File too large",
              here.inner().create_from("key", 100 * kib * kib, [](auto /*at*/, auto /*into*/) {}));
  CHECK(fs::is_empty(here.path("run")));
}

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

TEST_CASE("any store's checkpoints are cached by their manifests, though a name is used again") {
  const site here;
  const basic_store inner{here.inner()};
  auto options = here.cache();
  options.revisions = stint::manifest_revisions(inner);
  const stint::cached_store store{inner, options};
  const auto open = [&] { return stint::encrypted_store{store, here.key()}; };
  for (int life = 0; life < 2; ++life) {
    store.remove("");
    save(open, 1);
    CHECK(restore(open()) == 1);
    const auto fetched = store.statistics().fetched_bytes;
    CHECK(fetched > model::length * 8 * (life + 1));
    CHECK(restore(open()) == 1);
    CHECK(store.statistics().fetched_bytes == fetched);
  }
}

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

TEST_CASE("a checkpoint goes through both wrappers, and the cache holds no plain bytes") {
  const stacked_place here;
  for (const int step : {1, 2, 3}) save([&] { return here.store(); }, step);
  CHECK(here.inner().list("checkpoints").size() == 2);
  here.settle(in_checkpoint(3, shard));
  CHECK(restore(here.store()) == 3);
  const auto blocks = here.blocks();
  CHECK(blocks.size() >= 4);
  for (const auto& file : blocks) {
    const stint::directory_store folder{file.parent_path()};
    CHECK(read_text(folder, file.filename())->find("weights") == std::string::npos);
  }
  const stint::directory_store alone{here.inner().locate(in_checkpoint(3, ""))};
  CHECK(stint::verify_checkpoint(stint::encrypted_store{alone, here.key()}).empty());
}

TEST_CASE("a damaged encrypted checkpoint gives way to the one before, and ages out") {
  const site here;
  const auto open = [&] { return here.encrypted(); };
  for (const int step : {1, 2}) save(open, step);
  const auto damage = [&](const char* file, std::size_t at) {
    test::flip_byte(here.inner().locate(in_checkpoint(2, file)), at);
  };
  std::string cause;
  SUBCASE("a shard") { damage(shard, 200'000), cause = "in chunk 3"; }
  SUBCASE("a shard's header") { damage(shard, 50), cause = "altered header"; }
  SUBCASE("the manifest") { damage("/manifest.json", 0), cause = "start was altered"; }
  SUBCASE("the data key") { damage("/stint-keys/1", 70), cause = "the data key"; }
  test::event_collector events;
  CHECK(restore(open(), {.on_event = events.sink()}) == 1);
  CHECK(events.values_of("cause").at(0).c_str() == doctest::Contains{cause.c_str()});
  for (const int step : {3, 4}) save(open, step);
  CHECK(here.inner().list("checkpoints").size() == 2);
}

TEST_CASE("a wrong key neither falls back, nor saves, nor deletes") {
  const site here;
  for (const int step : {1, 2}) save([&] { return here.encrypted(); }, step);
  SUBCASE("in a whole run") {}
  SUBCASE("where only checkpoints are left") { here.inner().remove("stint-keys"); }
  const auto wrong = [&] { return here.encrypted('b'); };
  CHECK_FAILS(config_error, "wrong key", restore(wrong()));
  CHECK_FAILS(config_error, "wrong key", save(wrong, 3));
  CHECK_FAILS(config_error, "wrong key", wrong().append("events/log", {}));
  CHECK(here.inner().list("checkpoints").size() == 2);
  save([&] { return here.encrypted(); }, 3);
  CHECK(restore(here.encrypted()) == 3);
}

TEST_CASE("a plain run is not taken for an encrypted one") {
  const site here;
  save([&] { return here.inner(); }, 1);
  CHECK_FAILS(config_error, "not encrypted", restore(here.encrypted()));
}

TEST_CASE("the wrapping key rotates without touching the data, wherever that is interrupted") {
  const site here;
  const stint::any_store running = here.encrypted();
  for (const int step : {1, 2}) save([&]() -> const stint::any_store& { return running; }, step);
  running.append("log", bytes_of("before"));
  here.inner().create("checkpoints/notes.txt", bytes_of("no folder"));
  const auto before = here.stored(in_checkpoint(2, shard));
  const auto both = [&](const stint::any_store& inner) {
    return stint::encrypted_store{inner, here.key('b'), {here.key('a')}};
  };
  for (int allowed = 0; allowed < 6; ++allowed) {
    const auto cut = [left = allowed](const std::string& /*key*/) mutable {
      if (left-- == 0) throw storage_error{"cut"};
    };
    CHECK_FAILS(storage_error, "cut", both(test::hooked_store{here.inner(), cut}).rewrap());
    CHECK(restore(both(here.inner())) == 2);
  }
  CHECK(both(here.inner()).rewrap() == 3);
  running.append("log", bytes_of(" and after"));
  CHECK(read_text(here.encrypted('b'), "log") == "before and after");
  CHECK(restore(here.encrypted('b')) == 2);
  CHECK_FAILS(config_error, "wrong key", restore(here.encrypted('a')));
  CHECK(here.inner().list(in_checkpoint(2, "/stint-keys")).size() == 1);
  CHECK((here.stored(in_checkpoint(2, shard)) == before));
}

TEST_SUITE_END();
