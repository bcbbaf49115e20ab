// Three pipeline stages by any number of data replicas learn to mirror a vector, with GPipe's
// schedule. The argument is the number of steps.
//
//   stint run -n 6 --run-dir runs/pipeline -- pipeline 2000
#include <iostream>
#include <optional>
#include <stint/stint.hpp>
#include <string>

#include "stage.hpp"

namespace {

using generation = stint::generation<stint::host>;

constexpr int stages = 3;
constexpr int micro_batches = 4;
constexpr std::int64_t batch = 64;
constexpr float learning_rate = 0.05F;

float feature(std::uint64_t sample, std::size_t index) {
  return std::sin(static_cast<float>(sample * (index + 1) % 1009));
}

/// What a rank holds for as long as it keeps its place in the pipeline.
class worker {
 public:
  explicit worker(int place) : place_{place}, layer_{static_cast<unsigned>(place), batch} {
    state_.add("stage" + std::to_string(place) + ".weight", layer_.weights,
               {.shape = {width, width}, .split_over = {"pipeline"}});
    sampler_.add_to(state_);
  }

  int place() const { return place_; }

  void train(generation& gen, std::int64_t steps) {
    gen.restore(state_, [&] { layer_.weights = stage{static_cast<unsigned>(place_), 0}.weights; });
    while (gen.steps_remain(steps)) step(gen);
    if (gen.is_coordinator() && report_.loss) std::cout << "loss " << *report_.loss << '\n';
  }

 private:
  /// It only queues work. The stream keeps that in order, and `commit` waits for it.
  void step(generation& gen) {
    samples_ = sampler_.next(batch, gen.mesh().along("data"));
    layer_.gradient = {};
    loss_ = {};
    auto& pipeline = gen.group("pipeline");
    for (int part = 0; part < micro_batches; ++part) forward(pipeline, rows_of(part));
    for (int part = 0; part < micro_batches; ++part) backward(pipeline, rows_of(part));
    gen.group("data").all_reduce(layer_.gradient, stream_);
    gen.world().all_reduce(loss_, stream_);
    stream_.enqueue([&] { report_.loss = loss_[0]; });
    const auto update = [&] {
      for (std::size_t i = 0; auto& each : layer_.weights)
        each -= learning_rate * layer_.gradient[i++];
    };
    gen.commit(stream_, update, report_);
  }

  void forward(stint::host& pipeline, stint::flat_range rows) {
    if (place_ == 0) {
      for_each(rows, [this](std::size_t row) { load(row); });
    } else {
      pipeline.receive(part_of(layer_.inputs, rows), place_ - 1, stream_);
    }
    for_each(rows, [this](std::size_t row) { layer_.forward(row); });
    if (place_ + 1 < stages) pipeline.send(part_of(layer_.outputs, rows), place_ + 1, stream_);
  }

  void backward(stint::host& pipeline, stint::flat_range rows) {
    if (place_ + 1 == stages) {
      for_each(rows, [this](std::size_t row) { compare(row); });
    } else {
      pipeline.receive(part_of(layer_.from_behind, rows), place_ + 1, stream_);
    }
    for_each(rows, [this](std::size_t row) { layer_.backward(row); });
    if (place_ > 0) pipeline.send(part_of(layer_.to_front, rows), place_ - 1, stream_);
  }

  void load(std::size_t row) {
    for (std::size_t i = 0; auto& each : stage::at(layer_.inputs, row))
      each = feature(samples_[row], i++);
  }

  void compare(std::size_t row) {
    for (std::size_t i = 0; i < width; ++i) {
      const float miss = stage::at(layer_.outputs, row)[i] - feature(samples_[row], width - 1 - i);
      loss_[0] += miss * miss / (2 * batch);
      stage::at(layer_.from_behind, row)[i] = miss / batch;
    }
  }

  stint::flat_range rows_of(int micro_batch) const {
    return stint::position{micro_batch, micro_batches}.share_of(std::ssize(samples_));
  }

  static stint::view part_of(std::vector<float>& all, stint::flat_range rows) {
    const auto elements = [](std::int64_t count) {
      return static_cast<std::size_t>(count) * width;
    };
    return stint::view{all}.slice(elements(rows.begin), elements(rows.end - rows.begin));
  }

  void for_each(stint::flat_range rows, const std::function<void(std::size_t)>& work) {
    stream_.enqueue([=] {
      for (auto row = rows.begin; row < rows.end; ++row) work(static_cast<std::size_t>(row));
    });
  }

  int place_;
  stage layer_;
  stint::sampler sampler_{/*samples=*/1000, /*seed=*/1};
  std::vector<std::uint64_t> samples_;
  std::array<float, 1> loss_{};
  stint::step_report report_;
  stint::state state_;
  stint::cpu::stream stream_;
};

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const std::int64_t steps = argc > 1 ? std::stoll(argv[1]) : 2000;
    auto options = stint::options::from_environment();
    options.axes = {{"data"}, {"pipeline", stages}};
    std::optional<worker> mine;
    stint::job<stint::host>{options}.run([&](generation& gen) {
      // A rank keeps its stage, unless it comes back as a spare.
      const int place = gen.mesh().along("pipeline").index;
      if (!mine || mine->place() != place) mine.emplace(place);
      mine->train(gen, steps);
    });
  });
}
