// Loading into another layout, in part, or from files of another origin.
#include <atomic>
#include <latch>
#include <numeric>
#include <random>

#include <stint/checkpoint/pretrained.hpp>
#include <stint/core/detail/thread_pool.hpp>

#include "checkpoint_support.hpp"

using namespace test::checkpoints;

namespace {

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

}  // namespace

TEST_SUITE_BEGIN("loading");

TEST_CASE("later chunks do not wait for a slow one, and a failure comes in its turn") {
  std::latch last_has_begun{1};
  std::atomic<int> begun = 0;
  {
    stint::detail::thread_pool readers{"test", 2, [&](std::size_t number) {
                                         ++begun;
                                         if (number == 0) last_has_begun.wait();
                                         if (number != 9) return;
                                         last_has_begun.count_down();
                                         throw stint::damage_error{"the last chunk"};
                                       }};
    for (int released = 0; released < 10; ++released) readers.release();
    for (std::size_t number = 0; number < 9; ++number) readers.await(number);
    CHECK_FAILS(stint::damage_error, "the last chunk", readers.await(9));
    CHECK(!readers.release());
  }
  CHECK(begun == 10);
}

TEST_CASE("a checkpointer refuses another fingerprint, unless it has none") {
  const test::scratch_dir dir;
  tensor weights{10, 7};
  stint::state state;
  state.add("w", weights.data.view());
  checkpointer saver{dir.store(), {.fingerprint = {{"seed", "1"}}}};
  saver.save(state, {}, {1, 1}, weights.stream);
  saver.flush();
  weights.fill(8);

  checkpointer other_job{dir.store(), {.fingerprint = {{"seed", "2"}}}};
  CHECK_FAILS(stint::config_error, "belongs to another job", other_job.restore(state));
  CHECK(weights.is_all(8));
  CHECK(checkpointer{dir.store()}.restore(state) == stint::version{1, 1});
  CHECK(saver.restore(state) == stint::version{1, 1});
  CHECK(weights.is_all(7));
}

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
    stint::export_checkpoint(dir.store(), first_key, dir.store("model"));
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
                stint::detail::decode_index(
                    encode_index(stint::detail::shard_index{.files = {{name}}}), "m"));
  }
}

TEST_CASE("PyTorch's shards are joined, unless some are missing or of another save") {
  const test::scratch_dir dir;
  const auto put_columns = [&](int rank, int first, const std::string& values) {
    const auto place = stint::detail::to_line({{"w", {{"saved_offsets", {0, first}}}}});
    const stint::detail::json header{{"__metadata__", {{"DCP_SHARDING_INFO", place}}},
                                     {"w",
                                      {{"dtype", "U8"},
                                       {"shape", {2, values.size() / 2}},
                                       {"data_offsets", {0, values.size()}}}}};
    put(dir, "m/shard-0000" + std::to_string(rank) + "-model-00001-of-00001.safetensors",
        safetensors(header.dump(), values));
  };
  std::string weights(8, '?');
  stint::state state;
  state.add("w", stint::view{weights.data(), 8, stint::dtype::u8}, {.shape = {2, 4}});
  const auto load = [&] { stint::load_pretrained(state, dir.store(), "m"); };
  put_columns(2, 1, "bcdfgh");
  CHECK_FAILS(stint::damage_error, "lacks part of 'w'", load());
  put_columns(1, 0, "ae");
  load();
  CHECK(weights == "abcdefgh");
  put_columns(3, 3, "xy");
  CHECK_FAILS(stint::damage_error, "has left an older one's shards", load());
  put(dir, "m/indexes/000/00000.index", "");
  CHECK_FAILS(config_error, "not a complete checkpoint", load());
}

TEST_CASE("a folder with an old and a new save gives the only whole one, or is refused") {
  const test::scratch_dir dir;
  const auto tensor = [](const std::string& name) {
    return safetensors(R"({")" + name + R"(":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}})",
                       "1");
  };
  put(dir, "model.safetensors", tensor("new"));
  put(dir, "model.safetensors.index.json", R"({"weight_map": {"old": "model-1.safetensors"}})");
  CHECK(stint::list_tensors(dir.store(), "").at(0).name == "new");
  put(dir, "model-1.safetensors", tensor("old"));
  CHECK_FAILS(config_error, "has two saves", stint::list_tensors(dir.store(), ""));
  CHECK(stint::list_tensors(dir.store(), "model.safetensors.index.json").at(0).name == "old");
}

TEST_CASE("a pickle is refused with the command that converts it") {
  const test::scratch_dir dir;
  for (const auto* key : {"a.pt", "hub/pytorch_model.bin", "dcp/__0_0.distcp"}) put(dir, key, "PK");
  for (const auto* key : {"a.pt", "hub", "dcp"})
    CHECK_FAILS(config_error, "s.save_file({k: v", stint::list_tensors(dir.store(), key));
  CHECK_FAILS(config_error, "dcp_to_torch", stint::list_tensors(dir.store(), "dcp"));
}

TEST_CASE("a type that no dtype has is loaded as its bytes") {
  const test::scratch_dir dir;
  put(dir, "w.safetensors",
      safetensors(R"({"w":{"dtype":"F6_E2M3","shape":[2,4],"data_offsets":[0,6]}})", "abcdef"));
  std::string row(3, '?');
  stint::state state;
  state.add("w", stint::view{row.data(), 3, stint::dtype::u8},
            {{2, 3}, stint::flat_range{3, 6}, {"data"}});
  stint::load_pretrained(state, dir.store(), "w.safetensors");
  CHECK(row == "def");
  CHECK(stint::list_tensors(dir.store(), "w.safetensors").at(0).type == "F6_E2M3");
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

TEST_SUITE_END();
