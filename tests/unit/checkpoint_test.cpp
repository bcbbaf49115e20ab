// It is built once for each device.
#include <atomic>
#include <latch>
#include <numeric>
#include <random>

#include <stint/checkpoint/detail/manifest.hpp>
#include <stint/checkpoint/pretrained.hpp>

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

/// A tensor that is cut at random among ranks: into flat ranges, or into boxes that are dealt out.
class random_layout {
 public:
  random_layout(const stint::dims& shape, std::mt19937& random)
      : shape_{shape}, regions_(random() % 5 + 1), is_flat_{random() % 3 == 0} {
    const auto within = [&](std::int64_t most) {
      return std::uniform_int_distribution<std::int64_t>{0, most}(random);
    };
    while (cuts_.size() < regions_.size()) cuts_.push_back(within(stint::detail::volume(shape)));
    cuts_.push_back(stint::detail::volume(shape));
    std::ranges::sort(cuts_);
    std::vector boxes{stint::detail::whole_box(shape)};
    for (auto left = shape.empty() ? 0 : random() % 9; left > 0; --left) {
      auto& low = boxes[random() % boxes.size()];
      auto high = low;
      const auto d = random() % shape.size();
      low.extents[d] = within(low.extents[d]);
      high.offsets[d] += low.extents[d];
      high.extents[d] -= low.extents[d];
      boxes.push_back(high);
    }
    std::ranges::shuffle(boxes, random);
    for (const auto& each : boxes) regions_[random() % regions_.size()].push_back(each);
  }

  /// Calls `act` for each rank, whose elements are their own places in the tensor if `filled`.
  /// Afterwards they must be.
  void on_each_rank(bool filled,
                    const std::function<void(stint::state&, const stint::mesh&)>& act) const {
    for (std::size_t rank = 0; rank < regions_.size(); ++rank) {
      stint::layout where{shape_, regions_[rank], {"data"}};
      if (is_flat_) where.region = stint::flat_range{cuts_[rank], cuts_[rank + 1]};
      const auto expected = places_of(rank);
      auto values = filled ? expected : std::vector<std::int64_t>(expected.size(), -1);
      stint::state state;
      state.add("w", values, where);
      act(state, {static_cast<int>(rank), static_cast<int>(regions_.size())});
      REQUIRE(values == expected);
    }
  }

 private:
  /// By none of the library's geometry.
  std::vector<std::int64_t> places_of(std::size_t rank) const {
    std::vector<std::int64_t> places;
    if (is_flat_) {
      for (auto at = cuts_[rank]; at < cuts_[rank + 1]; ++at) places.push_back(at);
      return places;
    }
    for (const auto& [offsets, extents] : regions_[rank]) {
      for (std::int64_t at = 0; at < cuts_.back(); ++at) {
        bool inside = true;
        auto rest = at;
        for (auto d = shape_.size(); d-- > 0; rest /= shape_[d]) {
          const auto index = rest % shape_[d] - offsets[d];
          inside = inside && index >= 0 && index < extents[d];
        }
        if (inside) places.push_back(at);
      }
    }
    return places;
  }

  stint::dims shape_;
  std::vector<std::vector<stint::box>> regions_;
  std::vector<std::int64_t> cuts_{0};
  bool is_flat_;
};

std::string safetensors(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string{reinterpret_cast<const char*>(&length), sizeof length}.append(header + data);
}

void put(const test::scratch_dir& dir, const std::string& key, const std::string& bytes) {
  dir.store().replace(key, stint::detail::bytes_of(bytes));
}

using names = std::vector<std::string>;
constexpr const char* first_key = "checkpoints/gen-00000001-step-000000000001";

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

TEST_CASE("any random cut of a tensor loads from any other, and from its export") {
  for (unsigned seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    stint::dims shape(random() % 4 + 1);
    for (auto& extent : shape) extent = static_cast<std::int64_t>(random() % 6) + 1;
    const test::scratch_dir dir;
    stint::cpu::stream stream;
    random_layout{shape, random}.on_each_rank(true, [&](auto& state, auto& ranks) {
      stint::checkpointer<stint::cpu> saver{dir.store()};
      saver.save(state, ranks, {1, 1}, stream);
      saver.flush();
    });
    random_layout{shape, random}.on_each_rank(false, [&](auto& state, auto& /*ranks*/) {
      stint::checkpointer<stint::cpu>{dir.store()}.restore(state);
    });
    stint::export_checkpoint(dir.store(first_key), dir.store("model"));
    random_layout{shape, random}.on_each_rank(false, [&](auto& state, auto& /*ranks*/) {
      stint::load_pretrained(state, dir.store(), "model");
    });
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

TEST_CASE("fine-tuning loads some tensors, and all that differ are listed by name") {
  const test::scratch_dir dir;
  save(dir.store(), {1, 1}, {2, 2});
  tensor body{42, -1};
  tensor tied{42, -1};
  tensor head{12, -1};
  tensor fresh{1, -1};
  double rate = 0;
  stint::state state;
  state.add("tiles", body.data.view(), {small});
  state.add("tied", tied.data.view(), {small});
  state.add("flat", head.data.view(), {{6, 2}});
  state.add("columns", head.data.view(), {{2, 6}});
  state.add("adapter", fresh.data.view());
  state.add("moment", fresh.data.view());
  state.add_small("rate", rate);
  stint::load_options options{[](const std::string& name) -> std::string {
    if (name == "moment") return "";
    return name == "tied" ? "tiles" : name;
  }};
  const auto load = [&] {
    return stint::load_pretrained(state, dir.store(), first_key, options, device());
  };
  const char* misshapen =
      "'columns' is I32 [2, 6] here but I32 [6, 7], 'flat' is I32 [6, 2] here but I32 [6, 7] in";
  CHECK_FAILS(config_error, misshapen, checkpointer{dir.store()}.restore(state));
  CHECK_FAILS(config_error, "lacks 'adapter', 'moment', 'tied'",
              checkpointer{dir.store()}.restore(state));
  CHECK_FAILS(config_error, "lacks 'adapter';", load());
  options.allow_missing = true;
  CHECK_FAILS(config_error, "has 'empty', 'first_stage', 'replicated', which this", load());
  options.allow_extra = true;
  CHECK_FAILS(config_error, misshapen, load());
  CHECK((body.is_all(-1) && rate == 0));

  options.allow_misshapen = true;
  const auto report = load();
  CHECK(report.missing == names{"adapter"});
  CHECK(report.extra == names{"empty", "first_stage", "replicated"});
  CHECK(report.misshapen == names{"columns", "flat"});
  CHECK(body.data.read(body.stream)[41] == 4100 + 1 + 5 * 7);
  CHECK(tied.data.read(tied.stream)[41] == 4100 + 1 + 5 * 7);
  CHECK((head.is_all(-1) && fresh.is_all(-1) && rate == 1));
  CHECK_FAILS(config_error, "one folder under a run's checkpoints/",
              stint::list_tensors(dir.store(), ""));
}

TEST_CASE("floats are widened and narrowed across chunks, but only on request") {
  const test::scratch_dir dir;
  std::vector<float> wide(2'200'000);
  std::vector<stint::bfloat16> narrow(wide.size());
  for (std::size_t i = 0; i < wide.size(); ++i) {
    narrow[i] = stint::bfloat16{wide[i] = static_cast<float>(i % 251)};
  }
  stint::state saved;
  saved.add("a", wide);
  saved.add("b", narrow);
  stint::cpu::stream stream;
  stint::checkpointer<stint::cpu> saver{dir.store()};
  saver.save(saved, {}, {1, 1}, stream);
  saver.flush();

  std::vector<stint::float16> narrowed(wide.size());
  std::vector<float> widened(wide.size());
  stint::state state;
  state.add("a", narrowed);
  state.add("b", widened);
  CHECK_FAILS(config_error, "'b' is F32 [2200000] here but BF16",
              stint::load_pretrained(state, dir.store(), first_key));
  stint::load_pretrained(state, dir.store(), first_key, {.convert_floats = true});
  CHECK((widened == wide));
  CHECK(std::ranges::equal(narrowed, wide, {}, [](auto each) { return static_cast<float>(each); }));
}

TEST_CASE("a bad safetensors file or index is named with its cause") {
  const test::scratch_dir dir;
  const auto file = [](const std::string& fields, const std::string& data = "12345678") {
    return safetensors(std::string{R"({"w":{"dtype":"F32",)"}.append(fields).append("}}"), data);
  };
  const std::string good = R"("shape":[2],"data_offsets":[0,8])";
  for (const auto& [bytes, cause] : std::vector<std::pair<std::string, const char*>>{
           {"abc", "it has only 3 bytes"},
           {"version https://git-lfs", "Git LFS pointer"},
           {file(good).substr(0, 20), "claims a header of"},
           {safetensors("[]", ""), "not an object"},
           {safetensors("{", ""), "parse error"},
           {file(good, "1234"), "but its header describes"},
           {file(good, "123456789"), "but its header describes"},
           {file(R"("shape":[3],"data_offsets":[0,8])"), "'w' is F32 [3] but has 8 bytes"},
           {file(R"("shape":[1],"data_offsets":[4,8])"), "leave a gap"},
           {file(R"("shape":[-2],"data_offsets":[0,8])"), "impossible shape"},
           {file(R"("shape":[1e300],"data_offsets":[0,8])"), "not a whole number"}}) {
    put(dir, "m/a.safetensors", bytes);
    CHECK_FAILS(stint::damage_error, cause, stint::list_tensors(dir.store(), "m"));
    CHECK_FAILS(stint::damage_error, "m/a.safetensors is", stint::list_tensors(dir.store(), "m"));
  }
  for (const char* key : {"a.safetensors", "m/a.safetensors", "m/b.safetensors"}) {
    put(dir, key, file(good));
  }
  CHECK_FAILS(config_error, "add the index", stint::list_tensors(dir.store(), "m"));
  const auto through_index = [&](const std::string& tensor, const std::string& name) {
    put(dir, "m/model.safetensors.index.json",
        stint::detail::to_line({{"weight_map", {{tensor, name}}}}));
    return stint::list_tensors(dir.store(), "m/");
  };
  CHECK(through_index("w", "b.safetensors").at(0).shape == stint::dims{2});
  CHECK_FAILS(stint::damage_error, "b.safetensors lacks 'v'", through_index("v", "b.safetensors"));
  CHECK_FAILS(stint::damage_error, "c.safetensors is missing", through_index("w", "c.safetensors"));
  for (const auto& name : names{"../a.safetensors", dir.path("a.safetensors"), "..", "", "a\\..",
                                std::string{"b.safetensors"}.append(1, '\0')}) {
    CHECK_FAILS(stint::damage_error, "outside its folder", through_index("w", name));
    CHECK_FAILS(stint::damage_error, "outside its folder",
                stint::detail::decode_manifest(
                    encode_manifest(stint::detail::manifest{{1, 1}, 1, {{name}}}), "m"));
  }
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
