// Stands in for a GPU-bound trainer: it sleeps where a GPU would compute. Its state is a known
// function of the step and the position, so anything lost, repeated or misplaced shows.
#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include <stint/store/wrappers.hpp>

#include "command_line.hpp"
#include "common/backend.hpp"
#include "stores.hpp"

namespace {

struct settings {
  std::int64_t steps = 0;
  double step_ms = 0;
  int micro_batches = 1;
  double state_mib = 0;
  std::size_t gradient_kib = 0;
  bool sharded = false;
  bool even_shares = false;
  std::int64_t checkpoint_every = 0;
  std::vector<int> inner_axes;
  bool logs_unwinding = false;
};

/// Notes when this process learns that its generation has ended, and when its training thread has
/// come out of the aborts. The next generation logs both, as an `unwound` event.
class unwinding_log {
 public:
  /// Keep the result for as long as the generation's body runs.
  [[nodiscard]] stint::registration follow(stint::generation<backend>& gen) {
    gen.record("unwound", {{"noticed", noticed_.load()}, {"finished", finished_}});
    const auto watch = std::make_shared<stint::registration>(gen.watch(
        {.name = "the unwinding log", .abort = [this] { noticed_ = stint::detail::unix_time(); }}));
    return stint::registration{[this, watch] { finished_ = stint::detail::unix_time(); }};
  }

 private:
  std::atomic<double> noticed_ = 0;
  double finished_ = 0;
};

class known_state {
 public:
  known_state(std::int64_t total_words, const device_type& device, stream_type& stream)
      : total_{total_words}, device_{device}, stream_{&stream} {}

  /// Keeps what it has if `range` is the one that it holds already.
  void hold(stint::flat_range range, bool sharded, stint::state& whole) {
    if (words_ && range.begin == range_.begin && range.end == range_.end) return;
    whole.remove("words");
    range_ = range;
    words_.emplace(device_, static_cast<std::size_t>(range.end - range.begin));
    stint::layout where{.shape = {total_}, .region = range};
    if (sharded) where.split_over = {"data"};
    whole.add("words", words_->view(), where);
  }

  void initialise() {
    words_->write(*stream_,
                  for_each_word([](auto& word, auto place) { word = expected(place, 0); }));
    stream_->synchronize();
  }

  void advance() {
    words_->edit(*stream_, for_each_word([](auto& word, auto place) { word += 2 * place + 1; }));
  }

  void check(std::int64_t step) {
    const auto& words = words_->read(*stream_);
    if (are_right(words, step)) return;
    for_each_word([&](std::uint64_t word, std::uint64_t place) {
      if (word == expected(place, step)) return;
      throw stint::error{fmt::format("word {} of the state is wrong at step {}", place, step)};
    })(words);
  }

 private:
  static std::uint64_t expected(std::uint64_t place, std::int64_t step) {
    return (place + 1) * 0x9e3779b97f4a7c15 + static_cast<std::uint64_t>(step) * (2 * place + 1);
  }

  /// Without a branch or a product, so that it runs at the speed of memory.
  bool are_right(std::span<const std::uint64_t> words, std::int64_t step) const {
    const auto stride = expected(1, step) - expected(0, step);
    auto right = expected(static_cast<std::uint64_t>(range_.begin), step);
    std::uint64_t wrong_bits = 0;
    for (const auto word : words) {
      wrong_bits |= word ^ right;
      right += stride;
    }
    return wrong_bits == 0;
  }

  template <class Visit>
  std::function<void(std::span<std::uint64_t>)> for_each_word(Visit visit) const {
    return
        [visit, first = static_cast<std::uint64_t>(range_.begin)](std::span<std::uint64_t> words) {
          for (auto place = first; auto& word : words) visit(word, place++);
        };
  }

  std::int64_t total_;
  device_type device_;
  stream_type* stream_;
  stint::flat_range range_;
  std::optional<device_array<std::uint64_t>> words_;
};

void sleep_in_parts(stint::generation<backend>& gen, std::chrono::steady_clock::time_point begun,
                    stint::seconds length, int parts) {
  for (int part = 1; part <= parts; ++part) {
    if (part > 1) gen.throw_if_over();
    std::this_thread::sleep_until(begun + length * part / parts);
  }
}

void run(const settings& given) {
  auto options = stint::options::from_environment();
  options.stores = known_stores();
  options.wrap_checkpoints = stint::store_wrappers{};
  options.checkpoint_every = given.checkpoint_every;
  options.checkpoint_at_finish = false;
  for (const int size : given.inner_axes) {
    options.axes.push_back({fmt::format("inner-{}", options.axes.size()), size});
  }
  options.fingerprint = {{"--state-mib", fmt::format("{}", given.state_mib)}};
  options.live_fingerprint = {{"--steps", std::to_string(given.steps)},
                              {"--sharded", given.sharded ? "on" : "off"}};

  const auto total_words = static_cast<std::int64_t>(given.state_mib * (1 << 17));
  const auto device = device_type::for_local_rank(options.local_rank);
  stream_type stream{device};
  known_state words{total_words, device, stream};
  device_array<std::int64_t> steps{device, std::max<std::size_t>(1, given.gradient_kib * 128)};
  stint::state state;
  unwinding_log unwinding;
  stint::job<backend> job{options, device};
  if (!given.sharded) {  // As a trainer builds its model before it joins. A shard has to wait.
    words.hold({0, total_words}, false, state);
    words.initialise();
  }
  job.run([&](auto& gen) {
    const auto logging = given.logs_unwinding ? unwinding.follow(gen) : stint::registration{};
    const int ranks = gen.mesh().size();
    const auto place = gen.mesh().along("data");
    words.hold((given.sharded ? place : stint::position{}).share_of(total_words), given.sharded,
               state);
    gen.restore(state, [&] { words.initialise(); });
    const auto first_step = gen.step();
    const stint::seconds whole_batch{given.step_ms / 1e3 * options.ranks * place.count / ranks};
    while (gen.steps_remain(given.steps)) {
      const auto share = given.even_shares ? place : gen.batch_share();
      const auto begun = std::chrono::steady_clock::now();
      const auto compute = whole_batch * (share.index < share.count ? 1 : 0) / share.count;
      if (gen.step() == first_step) words.check(first_step);  // As part of its compute.
      sleep_in_parts(gen, begun, compute, given.micro_batches);
      steps.write(stream, [&](auto mine) { std::ranges::fill(mine, gen.step()); });
      for (const auto& axis : options.axes) gen.group(axis.name).all_reduce(steps.view(), stream);
      gen.commit(stream, [&] {
        if (steps.read(stream)[0] != gen.step() * ranks) {
          throw stint::error{"the ranks' steps differ"};
        }
        words.advance();
      });
    }
    words.check(gen.step());
  });
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    settings given;
    CLI::App app{"A trainer that sleeps instead of computing. Start it with `stint run`.",
                 "paced_job"};
    const CLI::Range sane{0.0, 1e9};
    app.add_option("--steps", given.steps, "Run up to this step")->required()->check(sane);
    app.add_option("--step-ms", given.step_ms, "With all the wanted ranks")
        ->required()
        ->check(sane);
    app.add_option("--micro-batches", given.micro_batches, "Looks for a fault between them")
        ->envname("PACED_JOB_MICRO_BATCHES")
        ->check(CLI::Range(1, 1000));
    app.add_option("--state-mib", given.state_mib, "The global state's size")
        ->required()
        ->check(sane);
    app.add_option("--gradient-kib", given.gradient_kib, "The size of each step's all-reduces")
        ->check(sane);
    app.add_flag("--sharded", given.sharded, "Divide the state among the ranks");
    app.add_flag("--even-shares", given.even_shares, "Give a rank a share also while it is healed");
    app.add_option("--checkpoint-every", given.checkpoint_every, "Steps; 0 for never")
        ->envname("STINT_CHECKPOINT_EVERY")
        ->check(sane);
    app.add_option("--inner-axes", given.inner_axes, "The sizes of mesh axes besides the data axis")
        ->check(CLI::Range(1, 1024));
    app.add_flag("--log-unwinding", given.logs_unwinding,
                 "Log when a fault was noticed and unwound");
    if (parse_command_line(app, argc, argv)) run(given);
  });
}
