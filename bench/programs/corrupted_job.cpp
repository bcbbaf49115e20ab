// A job with sharded state and a loss, in which a fault is planted. It sleeps instead of computing,
// and fails unless it ends with the state of a run without faults. FAULT is one of:
//
//   memory     a bit of its shard flips between two commits
//   loss_once  a bit of its share's loss flips
//   loss       that happens whenever it computes one of those steps
//   batch      one sample has a huge loss, on any rank
//   random     every loss has unseeded noise, and there is one spike. The weights ignore the loss.
//
// The fault strikes on the host FAULT_HOST or at the rank FAULT_RANK, in the step after FAULT_AT,
// and again every FAULT_EVERY steps. With ONCE_DIR, a fault of a step that strikes once does so
// only in the first process to get there. With GATE, a host or a rank has no fault until that
// file exists. SEED chooses the bit, and the moment within the step.
//
// STEPS, STEP_MS and STATE_MIB set the size. With GLOBAL_LOSS it reports no local loss, and with
// COMMUNICATING its update runs before the vote.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <filesystem>
#include <random>
#include <set>
#include <stint/stint.hpp>
#include <string>
#include <thread>
#include <vector>

namespace {

using generation = stint::generation<stint::host>;

class trainer {
 public:
  void run() {
    state_.add("weights", weights_);
    stint::job<stint::host> job{stint::options::from_environment()};
    job.run([&](generation& gen) {
      hold(gen.mesh().along("data").share_of(words_));
      gen.restore(state_, [&] {
        weights_ = {};
        std::ranges::fill(moments_, 0);
      });
      while (gen.steps_remain(steps_)) step(gen);
      check(gen.step());
    });
  }

 private:
  static constexpr int batch = 12;

  void hold(stint::flat_range shard) {
    if (shard.begin == shard_.begin && shard.end == shard_.end) return;
    state_.remove("moments");
    shard_ = shard;
    moments_.assign(static_cast<std::size_t>(shard.end - shard.begin), 0);
    state_.add("moments", moments_, {.shape = {words_}, .region = shard, .split_over = {"data"}});
  }

  void step(generation& gen) {
    compute(gen);
    double own = loss_of(gen.step(), gen.mesh().along("data"));
    if (strikes(gen, "loss") || strikes_once(gen, "loss_once")) own = with_flipped_exponent(own);
    if (fault_ == "random") {
      own += std::uniform_real_distribution{}(noise_) + (strikes_once(gen, "random") ? 1e4 : 0);
    }
    loss_[0] = own;
    gen.world().all_reduce(loss_, stream_);
    gen.world().wait();

    const auto update = [&] {
      weights_[0] += fault_ == "random" ? loss_of(gen.step(), {}) : loss_[0];
      for (auto& each : moments_) ++each;
    };
    stint::step_report report{.loss = loss_[0]};
    if (!variables_.text("GLOBAL_LOSS")) report.local_loss = own;
    if (variables_.text("COMMUNICATING")) {
      gen.commit(stream_, stint::communicating{update}, report);
    } else {
      gen.commit(stream_, update, report);
    }
  }

  void compute(const generation& gen) {
    const auto before = pace_ * std::uniform_real_distribution{}(chance_);
    const bool flips = strikes_once(gen, "memory");
    std::this_thread::sleep_for(flips ? before : pace_);
    if (!flips) return;
    const auto bit = chance_() % (32 * moments_.size());
    moments_[bit / 32] ^= 1U << bit % 32;
    std::this_thread::sleep_for(pace_ - before);
  }

  /// Whole numbers, so that the order of a sum does not matter.
  double loss_of(std::int64_t step, stint::position share) const {
    double sum = 0;
    const auto [begin, end] = share.share_of(batch);
    for (auto sample = begin; sample < end; ++sample) {
      sum += static_cast<double>(100 + (step * step + 7 * sample * step) % 11);
      if (fault_ == "batch" && sample == 0 && is_due(step)) sum += 1e4;
    }
    return sum;
  }

  /// One of the exponent's bits that are 0, which makes it at least four times as large.
  double with_flipped_exponent(double value) const {
    const auto bits = std::bit_cast<std::uint64_t>(value);
    auto place = 53 + seed_ % 7;
    while ((bits >> place & 1U) != 0) ++place;
    return std::bit_cast<double>(bits | std::uint64_t{1} << place);
  }

  bool is_due(std::int64_t step) const { return step >= first_ && (step - first_) % every_ == 0; }

  bool strikes(const generation& gen, const char* fault) const {
    if (fault_ != fault || !is_due(gen.step())) return false;
    if (const auto gate = variables_.text("GATE"); gate && !std::filesystem::exists(*gate))
      return false;
    if (const auto rank = variables_.number<int>("FAULT_RANK")) return rank == gen.mesh().rank();
    return variables_.text("STINT_HOST") == variables_.text("FAULT_HOST");
  }

  bool strikes_once(const generation& gen, const char* fault) {
    if (!strikes(gen, fault) || !struck_.insert(gen.step()).second) return false;
    const auto folder = variables_.text("ONCE_DIR");
    return !folder ||
           std::filesystem::create_directories(*folder + "/" + std::to_string(gen.step()));
  }

  void check(std::int64_t steps) const {
    double expected = 0;
    for (std::int64_t step = 0; step < steps; ++step) expected += loss_of(step, {});
    if (weights_[0] != expected) throw stint::config_error{"the weights are wrong"};
    if (std::ranges::count(moments_, steps) != std::ssize(moments_))
      throw stint::config_error{"the moments are wrong"};
  }

  stint::environment variables_ = stint::environment::of_process();
  std::string fault_ = variables_.text("FAULT").value_or("");
  std::int64_t first_ = variables_.number<int>("FAULT_AT").value_or(40);
  std::int64_t every_ = variables_.number<int>("FAULT_EVERY").value_or(1'000'000'000);
  std::int64_t steps_ = variables_.number<int>("STEPS").value_or(60);
  stint::seconds pace_{variables_.number<double>("STEP_MS").value_or(2) / 1e3};
  std::int64_t words_ =
      static_cast<std::int64_t>(variables_.number<double>("STATE_MIB").value_or(0.1) * (1 << 18));
  unsigned seed_ = static_cast<unsigned>(variables_.number<int>("SEED").value_or(0));
  std::mt19937_64 chance_{seed_};
  std::mt19937_64 noise_{std::random_device{}()};
  std::set<std::int64_t> struck_;

  std::array<double, 1> weights_{};
  std::vector<std::uint32_t> moments_;
  stint::flat_range shard_{};
  std::array<double, 1> loss_{};
  stint::cpu::stream stream_;
  stint::state state_;
};

}  // namespace

int main() {
  return stint::guarded_main([] { trainer{}.run(); });
}
