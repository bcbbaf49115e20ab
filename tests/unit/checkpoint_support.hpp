#pragma once

#include <stint/checkpoint/detail/format/manifest.hpp>

#include "common/backend.hpp"
#include "support.hpp"

// What includes this is built once for each device.
namespace test::checkpoints {

namespace fs = std::filesystem;
using stint::config_error;

inline device_type device() { return device_type::for_local_rank(0); }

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

inline const stint::dims small{6, 7};

inline void save(const stint::any_store& run, stint::version at, const stint::dims& axes = {2, 1},
                 const stint::dims& shape = small,
                 const stint::checkpointer_options& options = {}) {
  test::on_ranks(static_cast<int>(axes[0] * axes[1]), [&](int rank) {
    model mine{rank, axes, shape};
    mine.train(static_cast<std::int32_t>(at.step));
    checkpointer saver{run, options};
    saver.save(mine.state, mine.ranks, at, mine.stream);
    saver.flush();
  });
}

/// The step that all ranks restored, having checked every element.
inline std::int64_t restore(const stint::any_store& run, const stint::dims& axes = {1, 1},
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

inline std::string newest_in(const test::scratch_dir& dir) {
  return stint::list_checkpoints(dir.store()).back().path;
}

inline constexpr const char* first_key = "checkpoints/gen-00000001-step-000000000001";

}  // namespace test::checkpoints
