// The wrappers as stores, and under checkpoints.
#include <sys/resource.h>

#include <numeric>

#include "wrappers_support.hpp"

using namespace test::wrappers;

namespace {

struct cached_place : site {
  stint::any_store store() const { return cached(6 * block); }
};

struct encrypted_place : site {
  stint::any_store store() const { return encrypted(); }
};

struct stacked_place : site {
  stint::any_store store() const { return stint::encrypted_store{cached(), key()}; }
};

/// A user's wrapper, which passes on only what every store must have.
struct opaque_store : stint::any_store {
  void require_writable() const = delete;
  void revisions() const = delete;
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

TEST_CASE_TEMPLATE_INVOKE(store_conformance, cached_place, encrypted_place, stacked_place);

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
  CHECK(stint::verify_checkpoint(stint::encrypted_store{alone, here.key()}, "").empty());
  const stint::encrypted_store run{here.inner(), here.key()};
  CHECK(stint::verify_checkpoint(run, stint::list_checkpoints(run).back().key).empty());
}

TEST_CASE("a cache around the encryption gets no plain bytes, whatever lies between them") {
  const site here;
  here.encrypted().create("weights", bytes_of(std::string(block, 'w')));
  here.settle("weights");
  const stint::any_store erased = here.encrypted();
  for (const auto& inner : {erased, stint::any_store{opaque_store{erased}}}) {
    const stint::cached_store store{inner, here.cache()};
    CHECK_FAILS(config_error, "put the encrypted_store outside", read_text(store, "weights"));
    CHECK(here.blocks().empty());
    CHECK(holds(inner, "weights", std::string(block, 'w')));
  }
  CHECK_FAILS(config_error, "plain text",
              stint::cached_store(erased, here.cache()).require_writable());
}

TEST_CASE("of two writers with different keys, one is refused before either has saved") {
  const site here;
  const model mine{0, 1};
  const auto reserve = [&](char key) {
    stint::checkpointer<stint::cpu>{here.encrypted(key)}.reserve(mine.state, mine.ranks);
  };
  reserve('a');
  CHECK_FAILS(config_error, "wrong key", reserve('b'));
  CHECK_NOTHROW(reserve('a'));
}

TEST_CASE("a writer that has missed a rotation adds no checkpoint under the former key") {
  const site here;
  const stint::any_store unaware = here.encrypted('a');
  const stint::encrypted_store aware{here.inner(), here.key('b'), {here.key('a')}};
  save([&]() -> const stint::any_store& { return unaware; }, 1);
  save([&]() -> const stint::encrypted_store& { return aware; }, 2);
  aware.rewrap();
  CHECK_FAILS(config_error, "restart the job with both keys",
              save([&]() -> const stint::any_store& { return unaware; }, 3));
  save([&]() -> const stint::encrypted_store& { return aware; }, 4);
  CHECK(restore(here.encrypted('b')) == 4);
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
