// A job with the README's loop and default options, whose one weight counts its updates. Each
// variable names the step of a mishap:
//
//   STEPS          the length of the run
//   DIE_AT         rank 0 is killed before this step, every time
//   THROW_AT       the ranks throw an error of the program's before this step, one after another
//   NAN_LOSS_AT    the last rank reports a loss that is not finite
//   NAN_WEIGHT_AT  the update makes the weight not finite, and reports nothing
//   SKIP_FROM      from here on, every step is skipped
//   FORK_AT        it forks a worker, ends it with SIGTERM, and prints the signal that it died of
//
// With THROW_AT_END the code after the loop throws. With PRINT_BYTES each step prints that much,
// and fails if it cannot. Once STOP_FILE exists, rank 1 stops just before a vote. SLIP names a way
// to treat the state or the log. With OWN_LOOP it calls `join` itself.
#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <future>
#include <optional>
#include <stint/stint.hpp>
#include <thread>
#include <variant>
#include <vector>

namespace {

int setting(const char* name) {
  static const auto variables = stint::environment::of_process();
  return variables.number<int>(name).value_or(0);
}

void fork_and_end_a_worker() {
  const pid_t worker = ::fork();
  if (worker == 0) {
    ::pause();
    std::_Exit(0);
  }
  ::kill(worker, SIGTERM);
  int status = 0;
  ::waitpid(worker, &status, 0);
  fmt::print("the worker died of {}\n", WIFSIGNALED(status) ? WTERMSIG(status) : 0);
}

bool slips(const char* name) {
  static const auto slip = stint::environment::of_process().text("SLIP");
  return slip == name;
}

using generation = stint::generation<stint::host>;

class trainer {
 public:
  trainer() {
    state_.add("updates", updates_);
    state_.add("extra", extra_,
               slips("one_name") ? stint::layout{.split_over = {"data"}} : stint::layout{});
    state_.add_small("counter", counter_);
    if (slips("own_seed")) counter_ = setting("STINT_LOCAL_RANK");
    if (slips("reassigned")) extra_ = std::vector<float>{1};
    if (slips("resized")) extra_.resize(1000);
    state_.add_small("tuning", tuning_);
    state_.add_small("best", best_);
    state_.add_small("phase", phase_);
    if (slips("empty_optional")) {
      best_ = setting("STINT_LOCAL_RANK");  // It stays behind in the bytes.
      best_.reset();
      phase_ = 1e300 * setting("STINT_LOCAL_RANK");
      phase_ = 'a';
    }
    if (slips("own_optional")) best_ = setting("STINT_LOCAL_RANK");
    if (slips("own_variant")) phase_ = 0.5 * setting("STINT_LOCAL_RANK");
    if (slips("copied_sampler") || slips("two_samplers") || slips("early_validation"))
      saved_sampler_.add_to(state_);
    if (slips("copied_sampler")) sampler_ = stint::sampler{saved_sampler_};
    if (slips("own_struct")) tuning_.rate = setting("STINT_LOCAL_RANK");
    if (slips("one_element_late") || slips("swaps_to_evaluate")) {
      table_.resize(std::size_t{1} << 20U);
      state_.add("table", table_);
    }
    if (slips("gap")) {
      const auto first = 2 * setting("STINT_LOCAL_RANK");
      state_.add("half", half_, {{6}, stint::flat_range{first, first + 1}, {"data"}});
    }
  }

  void train(generation& gen) {
    gen.restore(state_);
    if (slips("reads_ahead")) ++counter_;
    if (slips("decays_after_restore")) decay(gen);
    if (slips("early_validation")) saved_sampler_.next(8, {});
    for (int end = 10; slips("epochs") && end < setting("STEPS"); end += 10) {
      while (gen.steps_remain(end)) step(gen);
    }
    while (gen.steps_remain(setting("STEPS"))) {
      try {
        step(gen);
      } catch (const stint::regroup&) {
        if (slips("evaluates")) gen.record("regrouping", {});
        throw;
      }
      after_commit(gen);
    }
    if (slips("scales_after_loop")) updates_[0] /= 3;
    if (slips("scales_after_loop") && gen.number() < 3) throw stint::regroup{"a planted fault"};
    if (setting("THROW_AT_END") != 0) throw stint::config_error{"the test set is missing"};
    if (gen.is_coordinator()) fmt::print("{} updates\n", updates_[0]);
    if (gen.is_coordinator() && counter_ > 0) fmt::print("the counter is {}\n", counter_);
  }

 private:
  void before_sum(generation& gen) {
    const int rank = gen.mesh().rank();
    const auto now = [&](const char* name) { return setting(name) == gen.step() + 1; };
    std::this_thread::sleep_for(std::chrono::milliseconds{2});
    if (now("DIE_AT") && rank == 0) std::raise(SIGKILL);
    if (now("DIE_ONCE_AT") && rank == 0 && gen.number() == 1) std::raise(SIGKILL);
    if (now("THROW_AT")) {
      std::this_thread::sleep_for(std::chrono::milliseconds{100 * rank});
      throw stint::config_error{"a sample is malformed"};
    }
    draw_samples(gen.mesh().along("data"));
    if (slips("leaks") && gen.step() == 20 - 10 * (gen.number() % 2)) std::raise(SIGKILL);
    if (now("FORK_AT")) fork_and_end_a_worker();
    if (const int bytes = setting("PRINT_BYTES")) fmt::print("{:{}}\n", "", bytes);
    if (slips("outside_commit")) ++extra_[0];
    if (slips("outside_commit_late") && gen.step() >= 100) ++extra_[0];
    if (slips("one_rank_outside_commit") && gen.step() >= 100 && rank == 1) ++extra_[0];
    if (slips("one_element_late") && gen.step() >= 100) ++table_[654'321];
    if (slips("broadcast_into_state")) gen.world().broadcast(extra_, 0, stream_);
    if (slips("own_count") && gen.step() > 2) counter_ += rank;
    if (slips("evaluates")) evaluate(gen);
  }

  void draw_samples(stint::position share) {
    if (slips("two_samplers")) saved_sampler_.next(8, share);
    if (slips("unsaved_sampler") || slips("copied_sampler") || slips("two_samplers") ||
        slips("early_validation"))
      sampler_.next(8, share);
    if (slips("sampler_per_step")) stint::sampler{8, 1}.next(8, share);
  }

  void step(generation& gen) {
    const int rank = gen.mesh().rank();
    const auto now = [&](const char* name) { return setting(name) == gen.step() + 1; };
    before_sum(gen);
    loss_[0] = now("NAN_LOSS_AT") && rank == gen.mesh().size() - 1 ? NAN : 1;
    if (slips("early_sum") || slips("own_loss")) return commit_during_sum(gen);
    if (slips("gated_stream")) return commit_behind_gate(gen);
    if (slips("error_rate")) return commit_error_rate(gen);
    gen.world().all_reduce(loss_, stream_);
    if (rank == 1) stop_if_told(gen);
    const auto update = [&] { apply_update(gen); };
    const bool skip = setting("SKIP_FROM") != 0 && gen.step() + 1 >= setting("SKIP_FROM");
    if (slips("huge_loss")) {
      gen.commit(stream_, update, {.loss = 1e300});
    } else {
      gen.commit(stream_, update, {.loss = loss_[0], .skip = skip});
    }
  }

  void apply_update(generation& gen) {
    const int rank = gen.mesh().rank();
    updates_[0] += setting("NAN_WEIGHT_AT") == gen.step() + 1 ? NAN : 1;
    if (slips("torn") && gen.step() == 30) throw 0;  // NOLINT(*-exception-baseclass)
    if (slips("own_value")) extra_[0] += static_cast<float>(rank);
    if (slips("warm_own_value") && rank == 0 && gen.step() > 0) ++extra_[0];
    if (slips("late_branch") && rank == 0 && gen.step() >= 100) ++extra_[0];
    if (slips("swapped") || (slips("swapped_late") && gen.step() == 3)) extra_.swap(spare_);
    if (slips("grown_late") && gen.step() == 3) extra_.resize(1000, 1);
  }

  void decay(const generation& gen) {
    if (gen.step() > 0 && gen.step() % 10 == 0) ++counter_;
  }

  void after_commit(generation& gen) {
    if (slips("decays") || slips("decays_after_restore")) decay(gen);
    if (slips("validates") && gen.step() % 4 == 1) ++counter_;
    if (slips("after_commit") || slips("reads_ahead")) ++counter_;
    if (slips("after_commit_late") && gen.step() >= 100) ++counter_;
    if (slips("tensor_after_commit_once") && gen.step() == 100) ++extra_[0];
    if (slips("swaps_to_evaluate")) evaluate_other_values();
    if (slips("changes_and_fails") && gen.number() == 1 && gen.step() == 55) {
      updates_[0] = 7;
      throw stint::regroup{"a planted fault"};
    }
    if (slips("validation_sampler")) sampler_.next(8, {});
    if (slips("validation_sampler") && gen.number() == 1 && gen.step() == 4)
      throw stint::regroup{"a planted fault"};
    if (slips("records") && gen.step() % 4 >= gen.mesh().rank() && gen.mesh().rank() > 0) {
      gen.record("seen", {{"step", gen.step()}});
    }
  }

  /// The stream is held up, so that the sum is still under way when the loss is computed, either
  /// from its buffer or from this rank's share.
  void commit_during_sum(generation& gen) {
    const auto own = static_cast<float>(1 + gen.mesh().rank());
    loss_[0] = own;
    stream_.enqueue([] { std::this_thread::sleep_for(std::chrono::milliseconds{100}); });
    gen.world().all_reduce(loss_, stream_);
    gen.commit(stream_, [&] { ++updates_[0]; }, {.loss = (slips("own_loss") ? own : loss_[0]) / 2});
  }

  /// The stream gets to the sum only once its call has returned, and each rank has its own loss.
  void commit_behind_gate(generation& gen) {
    std::promise<void> gate;
    stream_.enqueue([opened = gate.get_future().share()] { opened.wait(); });
    gen.world().all_reduce(loss_, stream_);
    gate.set_value();
    gen.commit(stream_, [&] { ++updates_[0]; }, {.loss = 1.0 + gen.mesh().rank()});
  }

  /// Ranks are right or wrong about one sample each, so their losses often agree by chance.
  void commit_error_rate(generation& gen) {
    gen.world().all_reduce(loss_, stream_);
    const bool is_wrong = gen.mesh().rank() == 0 && gen.step() % 2 == 0 && gen.step() != 6;
    gen.commit(stream_, [&] { ++updates_[0]; }, {.loss = is_wrong ? 2 : 1});
  }

  /// It puts the values back, but only after a save has had the time to copy the others.
  void evaluate_other_values() {
    std::ranges::fill(table_, 7);
    std::this_thread::sleep_for(std::chrono::milliseconds{20});
    std::ranges::fill(table_, 0);
  }

  void stop_if_told(generation& gen) const {
    if (!std::filesystem::exists(stop_file_)) return;
    gen.world().wait();
    fmt::print(stderr, "the others are voting\n");
    ::pause();
  }

  /// It logs the number of ranks without a `wait`, while the first generation loses a rank.
  void evaluate(generation& gen) {
    if (gen.number() == 1 && gen.step() == 5 && !gen.is_coordinator()) std::raise(SIGKILL);
    loss_[0] = 1;
    gen.world().all_reduce(loss_, stream_);
    stream_.synchronize();
    gen.record("ranks", {{"count", double{loss_[0]}}});
  }

  std::string stop_file_ = stint::environment::of_process().text("STOP_FILE").value_or("");
  std::array<float, 1> updates_{};
  std::array<float, 1> half_{};
  std::vector<float> extra_{0};
  std::vector<float> spare_{0};
  std::vector<float> table_;
  std::int64_t counter_ = 0;
  struct {
    bool is_warm = false;
    double rate = 0;
  } tuning_;
  std::optional<double> best_;
  std::variant<char, double> phase_;
  stint::sampler sampler_{1000, 1};
  stint::sampler saved_sampler_{1000, 2};
  std::array<float, 1> loss_{};
  stint::cpu::stream stream_;
  stint::state state_;
};

/// It agrees with the other ranks after every step, and throws after step HOOK_THROWS_AT.
struct talkative : stint::component {
  static constexpr auto name = "talkative";

  void after_update(stint::generation_context& gen,
                    const stint::committed_step& /*step*/) override {
    gen.ranks().barrier("every step");
    if (gen.step() == setting("HOOK_THROWS_AT")) throw stint::config_error{"the loss diverges"};
  }
};

}  // namespace

int main() {
  return stint::guarded_main([] {
    trainer model;
    const auto options = stint::options::from_environment();
    auto parts = stint::components::standard(options);
    if (slips("talkative")) parts += talkative{};
    try {
      stint::job<stint::host> job{options, parts};
      if (setting("OWN_LOOP") == 0) return job.run([&](generation& gen) { model.train(gen); });
      while (auto gen = job.join()) try {
          model.train(*gen);
          gen->finish();
        } catch (const stint::regroup&) {  // NOLINT(bugprone-empty-catch): join again.
        }
    } catch (int) {
      throw stint::config_error{"the update has failed"};
    }
  });
}
