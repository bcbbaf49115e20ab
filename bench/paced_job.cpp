// Stands in for a GPU-bound trainer: it sleeps where a GPU would compute. Its state is a known
// function of the step and the position, so anything lost, repeated or misplaced shows.
#include <fmt/core.h>

#include <array>
#include <cstdint>
#include <optional>
#include <stint/stint.hpp>
#include <thread>

#include "command_line.hpp"

namespace {

struct settings {
  std::int64_t steps = 0;
  double step_ms = 0;
  double state_mib = 0;
  bool sharded = false;
  std::int64_t checkpoint_every = 0;
};

class known_state {
 public:
  explicit known_state(std::int64_t total_words) : total_{total_words} {}

  /// Keeps what it has if `range` is the one that it holds already.
  void hold(stint::flat_range range, bool sharded, stint::state& whole) {
    if (words_ && range.begin == range_.begin && range.end == range_.end) return;
    whole.remove("words");
    range_ = range;
    words_.emplace(stint::cpu{}, static_cast<std::size_t>(range.end - range.begin));
    stint::layout where{.shape = {total_}, .region = range};
    if (sharded) where.split_over = {"data"};
    whole.add("words", *words_, where);
  }

  void initialise() {
    each_word([](std::uint64_t& word, std::uint64_t place) { word = expected(place, 0); });
  }

  void advance() {
    each_word([](std::uint64_t& word, std::uint64_t place) { word += 2 * place + 1; });
  }

  void check(std::int64_t step) {
    each_word([&](std::uint64_t& word, std::uint64_t place) {
      if (word == expected(place, step)) return;
      throw stint::error{fmt::format("word {} of the state is wrong at step {}", place, step)};
    });
  }

 private:
  static std::uint64_t expected(std::uint64_t place, std::int64_t step) {
    return (place + 1) * 0x9e3779b97f4a7c15 + static_cast<std::uint64_t>(step) * (2 * place + 1);
  }

  template <class Visit>
  void each_word(Visit visit) {
    if (!words_) return;
    auto place = static_cast<std::uint64_t>(range_.begin);
    for (auto& word : *words_) visit(word, place++);
  }

  std::int64_t total_;
  stint::flat_range range_;
  std::optional<stint::buffer<std::uint64_t>> words_;
};

void run(const settings& given) {
  auto options = stint::options::from_environment();
  options.checkpoint_every = given.checkpoint_every;
  options.checkpoint_at_finish = false;
  options.fingerprint = {{"--state-mib", fmt::format("{}", given.state_mib)}};
  options.live_fingerprint = {{"--steps", std::to_string(given.steps)},
                              {"--sharded", given.sharded ? "on" : "off"}};

  const auto total_words = static_cast<std::int64_t>(given.state_mib * (1 << 17));
  known_state words{total_words};
  stint::state state;
  stint::cpu::stream stream;
  stint::job<stint::host> job{options};
  job.run([&](auto& gen) {
    const auto place = gen.mesh().along("data");
    words.hold((given.sharded ? place : stint::position{}).share_of(total_words), given.sharded,
               state);
    gen.restore(state, [&] { words.initialise(); });
    words.check(gen.step());
    const stint::seconds compute{given.step_ms / 1e3 * options.ranks / place.count};
    while (gen.steps_remain(given.steps)) {
      std::this_thread::sleep_for(compute);
      std::array steps{gen.step()};
      gen.world().all_reduce(steps, stream);
      gen.commit(stream, [&] {
        if (steps[0] != gen.step() * place.count) throw stint::error{"the ranks' steps differ"};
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
    app.add_option("--state-mib", given.state_mib, "The global state's size")
        ->required()
        ->check(sane);
    app.add_flag("--sharded", given.sharded, "Divide the state among the ranks");
    app.add_option("--checkpoint-every", given.checkpoint_every, "Steps; 0 for never")
        ->envname("STINT_CHECKPOINT_EVERY")
        ->check(sane);
    if (parse_command_line(app, argc, argv)) run(given);
  });
}
