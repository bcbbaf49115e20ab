// It is built once for each device.
#include <atomic>
#include <latch>
#include <numeric>
#include <random>

#include <stint/checkpoint/detail/manifest.hpp>

#include "common/backend.hpp"
#include "support.hpp"

namespace fs = std::filesystem;
using stint::config_error;

namespace {

device_type device() { return device_type::for_local_rank(0); }

struct checkpointer : stint::checkpointer<device_type> {
  explicit checkpointer(const stint::any_store& run,
                        const stint::checkpointer_options& options = {})
      : stint::checkpointer<device_type>{run, options, device()} {}
};

/// Equal integers on the device.
struct tensor {
  explicit tensor(std::size_t count, int value = 0) : data{device(), count} { fill(value); }

  void fill(int value) {
    data.write(stream, [&](auto all) { std::ranges::fill(all, value); });
    stream.synchronize();
  }

  bool is_all(int value) {
    return std::ranges::count(data.read(stream), value) == std::ssize(data);
  }

  stream_type stream{device()};
  device_array<int> data;
};

/// Makes the stream wait until the gate opens.
void hold_up(stream_type& stream, std::latch& gate) {
#ifdef ON_NCCL
  const auto wait = [](void* latch) { static_cast<std::latch*>(latch)->wait(); };
  cudaLaunchHostFunc(stream.native_handle(), wait, &gate);
#else
  stream.enqueue([&] { gate.wait(); });
#endif
}

/// One rank's part of tensors whose every element tells its own position.
class model {
 public:
  model(int rank, const stint::dims& axis_sizes, const stint::dims& shape)
      : ranks{rank,
              static_cast<int>(axis_sizes[0] * axis_sizes[1]),
              {{"data"}, {"tensor", static_cast<int>(axis_sizes[1])}}} {
    const auto whole = stint::detail::whole_box(shape);
    const auto total = stint::detail::volume(shape);
    const auto cut = [&](stint::box part, std::size_t dimension, const char* axis) {
      const auto [begin, end] = ranks.along(axis).share_of(shape[dimension]);
      part.offsets[dimension] = begin;
      part.extents[dimension] = end - begin;
      return part;
    };
    const auto columns = cut(whole, shape.size() - 1, "tensor");
    const auto range = ranks.along("data").share_of(total);
    add("replicated", {shape}, {whole});
    add("columns", {shape, columns, {"tensor"}}, {columns});
    add("tiles", {shape, cut(columns, 0, "data"), {"data", "tensor"}}, {cut(columns, 0, "data")});
    add("flat", {shape, range, {"data"}}, stint::detail::boxes_of(range, shape));
    add("empty", {{0, 3}}, {});
    if (ranks.along("tensor").index == 0) add("first_stage", {shape, {}, {"tensor"}}, {whole});
    state.add_small("rate", rate);
  }

  void train(std::int32_t step) {
    for (const auto& each : expected_at(step)) {
      values_.at(each.first).write(stream, [&](auto to) {
        std::ranges::copy(each.second, to.begin());
      });
    }
    rate = step;
  }

  bool is_at(std::int32_t step) {
    return rate == step && std::ranges::all_of(expected_at(step), [&](const auto& each) {
             return std::ranges::equal(values_.at(each.first).read(stream), each.second);
           });
  }

  stint::mesh ranks;
  stream_type stream{device()};
  stint::state state;
  double rate = 0;

 private:
  using tensors = std::map<std::string, std::vector<std::int32_t>>;

  void add(const std::string& name, const stint::layout& where,
           const std::vector<stint::box>& parts) {
    auto& places = positions_[name];
    for (const auto& part : parts) {
      stint::detail::for_each_run(part, stint::detail::whole_box(where.shape), part,
                                  [&](auto from, auto /*to*/, auto count) {
                                    while (count-- > 0) places.push_back(static_cast<int>(from++));
                                  });
    }
    auto& values = values_.try_emplace(name, device(), places.size()).first->second;
    values.write(stream, [](auto all) { std::ranges::fill(all, -1); });
    stream.synchronize();
    state.add(name, values.view(), where);
  }

  tensors expected_at(std::int32_t step) const {
    auto all = positions_;
    for (auto& [name, values] : all) {
      for (auto& value : values) value = value * 100 + step + static_cast<int>(name.size()) * 7;
    }
    return all;
  }

  tensors positions_;
  std::map<std::string, device_array<std::int32_t>> values_;
};

const stint::dims small{6, 7};

void save(const stint::any_store& run, stint::version at, const stint::dims& axes = {2, 1},
          const stint::dims& shape = small, const stint::checkpointer_options& options = {}) {
  test::on_ranks(static_cast<int>(axes[0] * axes[1]), [&](int rank) {
    model mine{rank, axes, shape};
    mine.train(static_cast<std::int32_t>(at.step));
    checkpointer saver{run, options};
    saver.save(mine.state, mine.ranks, at, mine.stream);
    saver.flush();
  });
}

/// The step that all ranks restored, having checked every element.
std::int64_t restore(const stint::any_store& run, const stint::dims& axes = {1, 1},
                     const stint::dims& shape = small,
                     const stint::checkpointer_options& options = {}) {
  const test::scratch_dir meeting;
  const auto size = static_cast<int>(axes[0] * axes[1]);
  std::vector<std::int64_t> steps(static_cast<std::size_t>(size));
  test::on_ranks(size, [&](int rank) {
    model mine{rank, axes, shape};
    const auto exchange = stint::bootstrap_through(meeting.store(), rank, size).exchange;
    const auto at = checkpointer{run, options}.restore(mine.state, exchange);
    if (at) CHECK(mine.is_at(static_cast<std::int32_t>(at->step)));
    steps[static_cast<std::size_t>(rank)] = at ? at->step : -1;
  });
  CHECK(std::ranges::count(steps, steps[0]) == size);
  return steps[0];
}

std::vector<std::int64_t> steps_in(const stint::any_store& run) {
  std::vector<std::int64_t> steps;
  for (const auto& each : stint::list_checkpoints(run)) steps.push_back(each.at.step);
  return steps;
}

std::string newest_in(const test::scratch_dir& dir) {
  return stint::list_checkpoints(dir.store()).back().path;
}

constexpr const char* second_shard = "/shard-00002-model-00001-of-00001.safetensors";

}  // namespace

TEST_SUITE_BEGIN("checkpoint");

TEST_CASE("any layout restores from any other") {
  std::mt19937 random{1};
  const auto up_to = [&](int most) {
    return std::uniform_int_distribution<std::int64_t>{1, most}(random);
  };
  for (int trial = 0; trial < 30; ++trial) {
    const stint::dims shape = trial % 2 == 0 ? stint::dims{up_to(9), up_to(9)}
                                             : stint::dims{up_to(5), up_to(5), up_to(5)};
    const stint::dims before{up_to(3), up_to(3)};
    const stint::dims after{up_to(3), up_to(3)};
    CAPTURE(trial);
    const test::scratch_dir dir;
    save(dir.store(), {1, 5}, before, shape);
    CHECK(restore(dir.store(), after, shape) == 5);
  }
}

TEST_CASE("pieces of several chunks reshard too") {
  const test::scratch_dir dir;
  save(dir.store(), {1, 5}, {1, 1}, {1201, 1999});
  CHECK(restore(dir.store(), {1, 3}, {1201, 1999}) == 5);
}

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
    if (file.path().filename() != "manifest.json") sizes.push_back(file.file_size());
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
  CHECK(stint::verify_checkpoint(stint::directory_store{newest_in(dir)}).empty());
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
      CHECK(stint::verify_checkpoint(stint::directory_store{each.path}).empty());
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
  save(run, {1, 50}, {2, 1}, small,
       {.keep = 2, .superseded = [](auto /*generation*/) { return true; }});
  CHECK(steps_in(run) == std::vector<std::int64_t>{30, 40, 50, 35});
  CHECK_FAILS(stint::storage_error, "never overwritten", save(run, {2, 35}));
  CHECK(restore(run) == 35);
  CHECK_FAILS(config_error, "at least 2", checkpointer(run, {.keep = 1}));
}

TEST_CASE("a flipped byte anywhere is found, and its file is named") {
  const test::scratch_dir dir;
  save(dir.store(), {1, 1});
  const stint::directory_store checkpoint{newest_in(dir)};
  for (const auto& name : checkpoint.list("")) {
    const auto path = checkpoint.locate(name);
    for (std::uintmax_t offset = 0; offset < fs::file_size(path); offset += 13) {
      test::flip_byte(path, offset);
      const auto damage = stint::verify_checkpoint(checkpoint);
      REQUIRE(damage.size() == 1);
      REQUIRE(damage[0].starts_with(path));
      test::flip_byte(path, offset);
    }
  }
  CHECK(stint::verify_checkpoint(checkpoint).empty());
}

TEST_CASE("all ranks fall back from a damaged checkpoint, and say why") {
  const test::scratch_dir dir;
  for (const int step : {1, 2}) save(dir.store(), {1, step});
  auto path = newest_in(dir) + second_shard;
  SUBCASE("a flipped byte") { test::flip_byte(path, fs::file_size(path) - 1); }
  SUBCASE("a short file") { fs::resize_file(path, 5000 - 900); }
  SUBCASE("a missing file") { fs::remove(path); }
  SUBCASE("an empty manifest") { fs::resize_file(path = newest_in(dir) + "/manifest.json", 0); }
  test::event_collector events;
  CHECK(restore(dir.store(), {3, 1}, small, {.on_event = events.sink()}) == 1);
  REQUIRE(events.values_of("cause").size() == 3);
  CHECK(events.values_of("cause")[0].starts_with(path));
}

TEST_CASE("a run whose checkpoints are all damaged does not start afresh") {
  const test::scratch_dir dir;
  CHECK(restore(dir.store()) == -1);
  save(dir.store(), {1, 1});
  fs::remove(newest_in(dir) + second_shard);
  CHECK_FAILS(stint::damage_error, second_shard, restore(dir.store()));
}

TEST_CASE("a checkpoint that does not fit is refused before anything is written") {
  const test::scratch_dir dir;
  save(dir.store(), {1, 1});
  CHECK_FAILS(config_error, "I32 [7, 6] here but I32 [6, 7] in checkpoint",
              restore(dir.store(), {1, 1}, {7, 6}));
  model mine{0, {1, 1}, small};
  mine.train(9);
  const tensor extra{1};
  mine.state.add("extra", extra.data.view());
  CHECK_FAILS(config_error, "lacks 'extra'", checkpointer{dir.store()}.restore(mine.state));
  CHECK(mine.is_at(9));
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

TEST_CASE("a manifest of a later format, or with a path in it, is refused") {
  using stint::detail::manifest;
  const std::string body = R"("format":2})";
  const auto later =
      R"({"xxh3":")" + stint::detail::checksum(stint::detail::bytes_of(body)) + "\"," + body;
  CHECK_FAILS(config_error, "format version 2", stint::detail::decode_manifest(later, "m"));
  const manifest escaping{{1, 1}, 1, {{"../secret"}}};
  CHECK_FAILS(stint::damage_error, "outside its folder",
              stint::detail::decode_manifest(encode_manifest(escaping), "m"));
}

TEST_CASE("an export divides whole tensors among files, and overwrites nothing") {
  const test::scratch_dir dir;
  save(dir.store(), {1, 1}, {2, 2});
  const stint::directory_store checkpoint{newest_in(dir)};
  stint::export_checkpoint(checkpoint, dir.store("out"), 400);
  CHECK(dir.store("out").list("") == std::vector<std::string>{"model-00001-of-00003.safetensors",
                                                              "model-00002-of-00003.safetensors",
                                                              "model-00003-of-00003.safetensors",
                                                              "model.safetensors.index.json"});
  CHECK_FAILS(config_error, "not empty", stint::export_checkpoint(checkpoint, dir.store("out")));
  CHECK_FAILS(config_error, "no manifest.json",
              stint::export_checkpoint(dir.store(), dir.store("other")));
}

TEST_SUITE_END();
