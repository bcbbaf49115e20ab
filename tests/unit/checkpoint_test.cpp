// Saving, retention and damage.
#include <atomic>
#include <cmath>
#include <latch>

#include <stint/checkpoint/detail/policy/history.hpp>
#include <stint/checkpoint/detail/save/finite.hpp>

#include "checkpoint_support.hpp"

using namespace test::checkpoints;

namespace {

/// Makes the stream wait until the gate opens.
void hold_up(stream_type& stream, std::latch& gate) {
#ifdef ON_NCCL
  const auto wait = [](void* latch) { static_cast<std::latch*>(latch)->wait(); };
  cudaLaunchHostFunc(stream.native_handle(), wait, &gate);
#else
  stream.enqueue([&] { gate.wait(); });
#endif
}

std::vector<std::int64_t> steps_in(const stint::any_store& run) {
  std::vector<std::int64_t> steps;
  for (const auto& each : stint::list_checkpoints(run)) steps.push_back(each.at.step);
  return steps;
}

constexpr const char* second_shard = "/shard-00002-model-00001-of-00001.safetensors";
constexpr const char* second_index = "/indexes/000/00001.index";

}  // namespace

TEST_SUITE_BEGIN("checkpoint");

TEST_CASE("a replicated tensor is written once, and its holders share the work") {
  const test::scratch_dir dir;
  test::on_ranks(4, [&](int rank) {
    tensor weights{1'000'000};
    stint::state state;
    state.add("w", weights.data.view(), {.shape = {1000, 1000}});
    checkpointer saver{dir.store()};
    saver.save(state, {rank, 4}, {1, 1}, weights.stream);
    saver.flush();
  });
  std::vector<std::uintmax_t> sizes;
  for (const auto& file : fs::directory_iterator{newest_in(dir)}) {
    if (file.path().extension() == ".safetensors") sizes.push_back(file.file_size());
  }
  CHECK(sizes == std::vector<std::uintmax_t>(4, 1'000'000 + 4096));
}

TEST_CASE("a save holds the values of its place in the stream, and is durable only once written") {
  const test::scratch_dir dir;
  std::promise<void> storage_gate;
  const test::hooked_store slow{dir.store(),
                                [open = storage_gate.get_future().share()](auto&) { open.wait(); }};
  test::event_collector events;
  checkpointer saver{slow, {.on_event = events.sink()}};
  tensor weights{1000};
  stint::state state;
  state.add("w", weights.data.view());
  tensor sevens{1000, 7};

  std::latch update_gate{1};
  saver.reserve(state, {});
  hold_up(weights.stream, update_gate);
  device().copy(weights.data.data(), sevens.data.data(), 4000, weights.stream);
  auto copy =
      saver.save(state, {}, {1, 1}, weights.stream);  // Returns although the update is held up.
  update_gate.count_down();
  copy.wait();
  weights.fill(8);
  CHECK(steps_in(dir.store()).empty());
  CHECK(std::ranges::count(events.values_of("status"), "durable") == 0);

  storage_gate.set_value();
  saver.flush();
  CHECK(events.values_of("status") == std::vector<std::string>{"staged", "durable"});
  CHECK(saver.restore(state) == stint::version{1, 1});
  CHECK(weights.is_all(7));
}

TEST_CASE("a state of many chunks is whole after all three stages of a save, and a restore") {
  const test::scratch_dir dir;
  const stint::dims shape{2201, 1999};  // Five of these fill three chunks of the staging area.
  save(dir.store(), {1, 5}, {1, 1}, shape);
  CHECK(stint::verify_checkpoint(dir.store(), stint::list_checkpoints(dir.store()).back().key)
            .empty());
  CHECK(restore(dir.store(), {1, 1}, shape) == 5);
}

TEST_CASE("a tensor that is added between two saves is saved") {
  const test::scratch_dir dir;
  checkpointer saver{dir.store()};
  stint::state state;
  tensor first{10, 1};
  tensor second{10'000, 2};
  state.add("first", first.data.view());
  saver.save(state, {}, {1, 1}, first.stream);
  state.add("second", second.data.view());
  saver.save(state, {}, {1, 2}, first.stream);
  saver.flush();
  second.fill(0);
  saver.restore(state);
  CHECK(second.is_all(2));
}

TEST_CASE("a save that is cut off at any storage operation leaves a whole checkpoint current") {
  int completed = 0;
  for (int allowed = 0; allowed < 10; ++allowed) {
    CAPTURE(allowed);
    const test::scratch_dir dir;
    for (const int step : {1, 2}) save(dir.store(), {1, step});
    std::atomic<int> operations = 0;
    const test::hooked_store dying{dir.store(), [&](const std::string& /*key*/) {
                                     if (operations++ >= allowed)
                                       throw stint::storage_error{"disk full"};
                                   }};
    const auto outcome = test::message_of<stint::storage_error>(
        [&] { save(dying, {1, 3}, {2, 1}, small, {.keep = 2}); });
    const auto step = restore(dir.store());
    CHECK((step == 3 || (step == 2 && outcome == "disk full")));
    completed += step == 3 ? 1 : 0;
    for (const auto& each : stint::list_checkpoints(dir.store())) {
      CHECK(stint::verify_checkpoint(stint::directory_store{each.path}, "").empty());
    }
  }
  CHECK(completed > 0);
  CHECK(completed < 6);
}

TEST_CASE("retention keeps the newest, clears away the unfinished, and spares a successor's work") {
  const test::scratch_dir dir;
  const auto run = dir.store();
  run.create("checkpoints/gen-00000001-step-000000000015/half-a-shard", {});
  run.create("checkpoints/notes/keep-me", {});
  for (const int step : {10, 20, 30, 40}) save(run, {1, step});
  CHECK(steps_in(run) == std::vector<std::int64_t>{20, 30, 40});
  CHECK(run.list("checkpoints").size() == 4);

  save(run, {2, 35});  // A later generation went back, so it is the newer.
  CHECK(restore(run) == 35);
  CHECK(stint::next_generation(run) == 3);
  model zombie{0, {1, 1}, small};
  stint::detail::saver superseded{
      run,
      std::make_shared<stint::detail::device_copier<device_type>>(device()),
      {{.keep = 2}, [](auto /*generation*/) { return true; }}};
  zombie.stream.synchronize();
  superseded.save(stint::detail::state_access::of(zombie.state), zombie.ranks, {1, 50});
  superseded.flush();
  CHECK(steps_in(run) == std::vector<std::int64_t>{30, 40, 50, 35});
  CHECK_FAILS(stint::storage_error, "never overwritten", save(run, {2, 35}));
  CHECK(restore(run) == 35);
  CHECK_FAILS(config_error, "at least 2", checkpointer(run, {.keep = 1}));
}

TEST_CASE(
    "retention keeps the first intact checkpoint from each Nth step of the run that went on") {
  const test::scratch_dir dir;
  const auto run = dir.store();
  const auto save_at = [&](std::int64_t generation, const stint::dims& steps) {
    for (const auto step : steps) {
      save(run, {generation, step}, {2, 1}, small, {.keep = 2, .keep_every = 30});
    }
  };
  save_at(1, {10, 30, 40, 50, 70, 80, 90});  // The save at 60 was skipped.
  CHECK(steps_in(run) == stint::dims{30, 70, 80, 90});
  save_at(2, {85, 91});  // This generation has abandoned the step 90 that was saved.
  fs::remove(newest_in(dir) + second_shard);
  save_at(2, {95, 100, 105, 110});
  CHECK(steps_in(run) == stint::dims{30, 70, 91, 95, 105, 110});
  CHECK_FAILS(config_error, "keep_every is -1", checkpointer(run, {.keep_every = -1}));
}

TEST_CASE("a damaged checkpoint is not one of those that are kept") {
  const test::scratch_dir dir;
  const auto run = dir.store();
  for (const int step : {1, 2}) save(run, {1, step});
  const auto shard = newest_in(dir) + second_shard;
  SUBCASE("a short file") { fs::resize_file(shard, 10); }
  SUBCASE("a missing file") { fs::remove(shard); }
  SUBCASE("a missing index") { fs::remove(newest_in(dir) + second_index); }
  SUBCASE("a damaged manifest") { test::flip_byte(newest_in(dir) + "/manifest.json", 50); }
  SUBCASE("a flipped byte that a restore has found") {
    test::flip_byte(shard, fs::file_size(shard) - 1);
    CHECK(restore(run) == 1);
  }
  save(run, {1, 3}, {2, 1}, small, {.keep = 2});
  CHECK(steps_in(run) == stint::dims{1, 2, 3});
  save(run, {1, 4}, {2, 1}, small, {.keep = 2});
  CHECK(steps_in(run) == stint::dims{3, 4});
}

TEST_CASE("a flipped byte anywhere is found, and its file is named") {
  const test::scratch_dir dir;
  save(dir.store(), {1, 1});
  for (const auto& file : fs::recursive_directory_iterator{newest_in(dir)}) {
    if (!file.path().has_extension()) continue;  // A folder, or a claim.
    const std::string path = file.path();
    for (std::uintmax_t offset = 0; offset < fs::file_size(path); offset += 13) {
      test::flip_byte(path, offset);
      const auto damage = stint::verify_checkpoint(dir.store(), first_key);
      REQUIRE(damage.size() == 1);
      REQUIRE(damage[0].starts_with(path));
      test::flip_byte(path, offset);
    }
  }
  CHECK(stint::verify_checkpoint(dir.store(), first_key).empty());
}

TEST_CASE("all ranks fall back from a damaged checkpoint, and say why") {
  const test::scratch_dir dir;
  for (const int step : {1, 2}) save(dir.store(), {1, step});
  auto path = newest_in(dir) + second_shard;
  SUBCASE("a flipped byte") { test::flip_byte(path, fs::file_size(path) - 1); }
  SUBCASE("a short file") { fs::resize_file(path, 5000 - 900); }
  SUBCASE("a missing file") { fs::remove(path); }
  SUBCASE("a missing index") { fs::remove(path = newest_in(dir) + second_index); }
  SUBCASE("another run's shard, with its index") {
    const test::scratch_dir other;
    save(other.store(), {1, 2}, {2, 1}, small, {.fingerprint = {{"run", "other"}}});
    for (const auto* name : {second_shard, second_index}) {
      fs::copy_file(newest_in(other) + name, path = newest_in(dir) + name,
                    fs::copy_options::overwrite_existing);
    }
  }
  SUBCASE("a manifest past the limit") {
    fs::resize_file(path = newest_in(dir) + "/manifest.json", std::uintmax_t{1} << 36U);
  }
  SUBCASE("an empty manifest") { fs::resize_file(path = newest_in(dir) + "/manifest.json", 0); }
  test::event_collector events;
  CHECK(restore(dir.store(), {3, 1}, small, {.on_event = events.sink()}) == 1);
  REQUIRE(events.values_of("cause").size() == 3);
  CHECK(events.values_of("cause")[0].starts_with(path));
}

TEST_CASE("a rank with a part of the state does not fall back alone") {
  const test::scratch_dir dir;
  for (const int step : {1, 2}) save(dir.store(), {1, step});
  fs::remove(newest_in(dir) + second_shard);
  model mine{1, {2, 1}, small};
  CHECK_FAILS(stint::damage_error, "an exchange", checkpointer{dir.store()}.restore(mine.state));
}

TEST_CASE("a store that begins to spoil shards does not cost the last sound checkpoint") {
  struct spoiling_store : stint::directory_store {
    const bool* spoils;

    bool create_streaming(const std::string& key, std::span<const std::byte> bytes,
                          const stint::arrival& await) const {
      const bool is_new = directory_store::create_streaming(key, bytes, await);
      if (*spoils) test::flip_byte(locate(key), bytes.size() - 1);
      return is_new;
    }
  };
  for (const int last_sound : {1, 2, 3, 4}) {
    const test::scratch_dir dir;
    bool spoils = false;
    model mine{0, {1, 1}, small};
    checkpointer saver{spoiling_store{dir.store(), &spoils}};
    for (int step = 1; step <= 10; ++step) {
      spoils = step > last_sound;
      mine.train(step);
      saver.save(mine.state, mine.ranks, {1, step}, mine.stream);
      test::message_of<stint::damage_error>([&] { saver.flush(); });
    }
    CHECK(restore(dir.store()) == last_sound);
  }
}

TEST_CASE("an infinity or a NaN is found in any place and any floating-point type") {
  const auto check = []<class T>(T /*type*/) {
    for (const float odd : {INFINITY, -INFINITY, NAN}) {
      for (std::size_t place = 0; place < 7; ++place) {
        std::vector<T> values(7, T{-65504.0F});
        const auto found = [&] {
          return stint::detail::has_non_finite(stint::dtype_of<T>,
                                               std::as_bytes(std::span{values}));
        };
        CHECK_FALSE(found());
        values[place] = T{odd};
        CHECK(found());
      }
    }
  };
  check(float{}), check(double{}), check(stint::float16{}), check(stint::bfloat16{});
}

TEST_CASE("a run whose checkpoints are all damaged does not start afresh") {
  const test::scratch_dir dir;
  CHECK(restore(dir.store()) == -1);
  save(dir.store(), {1, 1});
  fs::remove(newest_in(dir) + second_shard);
  CHECK_FAILS(stint::damage_error, second_shard, restore(dir.store()));
}

TEST_CASE("regions that leave a hole never become a checkpoint") {
  const test::scratch_dir dir;
  tensor part{5};
  stint::state state;
  state.add("w", part.data.view(), {{10}, stint::flat_range{0, 5}, {"data"}});
  checkpointer saver{dir.store()};
  saver.save(state, {}, {1, 1}, part.stream);
  CHECK_FAILS(config_error, "no rank holds part of 'w'", saver.flush());
  CHECK(steps_in(dir.store()).empty());
}

TEST_CASE("a manifest of a later format is refused by name") {
  using namespace stint::detail;
  const auto later = with_checksum(first_line_for({{"format", 3}}));
  CHECK_FAILS(config_error, "format version 3", decode_manifest(later, "m"));
}

TEST_CASE("a manifest that the store cannot read is passed over, but not if it can read none") {
  struct failing_store : stint::directory_store {
    std::string failing;

    auto read(const std::string& key, std::uint64_t offset, std::span<std::byte> into) const {
      if (key.ends_with(failing)) throw stint::storage_error{"input/output error"};
      return directory_store::read(key, offset, into);
    }
  };
  const test::scratch_dir dir;
  for (const int step : {1, 2}) save(dir.store(), {1, step});
  CHECK_FAILS(stint::storage_error, "input/output", restore(failing_store{dir.store(), ".json"}));
  CHECK(restore(failing_store{dir.store(), "2/manifest.json"}) == 1);
}

TEST_CASE("a rank reads a chunk once, however many of its boxes lie there") {
  struct counting_store : stint::directory_store {
    std::atomic<std::size_t>* bytes;

    auto read(const std::string& key, std::uint64_t offset, std::span<std::byte> into) const {
      if (key.ends_with(".safetensors")) *bytes += into.size();
      return directory_store::read(key, offset, into);
    }
  };
  const test::scratch_dir dir;
  tensor whole{1000, 7};
  stint::state saved;
  saved.add("w", whole.data.view());
  checkpointer{dir.store()}.save(saved, {}, {1, 1}, whole.stream);
  std::vector<stint::box> boxes;
  for (std::int64_t at = 980; at >= 0; at -= 20) boxes.push_back({{at}, {10}});
  tensor part{500};
  stint::state wanted;
  wanted.add("w", part.data.view(), {{1000}, boxes, {"data"}});
  std::atomic<std::size_t> bytes = 0;
  checkpointer{counting_store{dir.store(), &bytes}}.restore(wanted);
  CHECK(part.is_all(7));
  CHECK(bytes == 4000);
}

TEST_CASE("a step or a generation that no folder's name can hold is refused") {
  const test::scratch_dir dir;
  for (const stint::version at : {stint::version{1, -1}, {-1, 1}, {1, 1'000'000'000'000}}) {
    CHECK_FAILS(config_error, "cannot save step", save(dir.store(), at, {1, 1}));
  }
  CHECK(dir.store().list("checkpoints").empty());
}

TEST_CASE("the checkpoints of a run that was rolled back are refused without its history") {
  const test::scratch_dir dir;
  const auto run = dir.store();
  for (const int step : {1, 2}) save(run, {1, step});
  stint::detail::history{}.add(run, {1, {1, 1}, {{10, 20}}});
  CHECK(restore(run) == 1);
  SUBCASE("an abandoned one") {}
  SUBCASE("a later one that leaves out samples") {
    model mine{0, {1, 1}, small};
    checkpointer saver{run};
    saver.restore(mine.state);
    saver.save(mine.state, mine.ranks, {2, 2}, mine.stream);
    saver.flush();
  }
  run.remove("checkpoints/history-000001.json");
  CHECK_FAILS(config_error, "history-*.json", restore(run));
}

TEST_CASE("an export divides whole tensors among files, and overwrites nothing") {
  const test::scratch_dir dir;
  save(dir.store(), {1, 1}, {2, 2});
  stint::export_checkpoint(dir.store(), first_key, dir.store("out"), 400);
  CHECK(dir.store("out").list("") == std::vector<std::string>{"model-00001-of-00003.safetensors",
                                                              "model-00002-of-00003.safetensors",
                                                              "model-00003-of-00003.safetensors",
                                                              "model.safetensors.index.json"});
  CHECK_FAILS(config_error, "not empty",
              stint::export_checkpoint(dir.store(), first_key, dir.store("out")));
  CHECK_FAILS(config_error, "no manifest.json",
              stint::export_checkpoint(dir.store(), "", dir.store("other")));
}

TEST_SUITE_END();
