// A job whose process on the host SICK_HOST falls ill at the step SICK_FROM. At the end, each rank
// checks its weights against those of a run without faults. ILLNESS is one of:
//
//   slow        it computes 30% longer
//   weights     one bit of its weights flips, once in each process
//   memory      several do, between two commits
//   arithmetic  one bit of each of its gradients is wrong
//   nan_rank    its gradients are not finite
//   nan_once    one of them is not
//   nan_batch   that step's batch gives no finite gradient on any host
//   reports     it reports a finding of its own, with the advice to restart
//
// With SICK_RANK it is the program that is at fault: the illness is that of a rank, which may also
// be `last` or `coordinator`, on any host. With SICK_SIZE it shows only in a world of that size.
// With ONCE_FILE an illness that strikes once does so only in the process that creates that file.
//
// STEPS, STEP_MS and CROSS_CHECK_EVERY set the pace. With LENIENT the policy ignores every finding,
// and with STRICT it evicts for each. TENSOR_RANKS adds an axis whose ranks sum apart, and hold the
// same weights.
#include <algorithm>
#include <bit>
#include <filesystem>
#include <fstream>
#include <limits>
#include <stint/stint.hpp>
#include <string>
#include <thread>
#include <vector>

namespace {

using generation = stint::generation<stint::host>;
using numbers = std::vector<float>;

constexpr std::size_t size = 1000;
constexpr int batch = 12;

/// Small whole numbers, so that the order of a sum does not matter.
numbers true_gradient(std::int64_t step, stint::position share) {
  numbers gradient(size);
  const auto [begin, end] = share.share_of(batch);
  for (auto sample = begin; sample < end; ++sample) {
    for (auto place = step * sample; auto& each : gradient) each += static_cast<float>(place++ % 5);
  }
  return gradient;
}

void flip_bit(float& value) {
  value = std::bit_cast<float>(std::bit_cast<unsigned>(value) ^ 1U << 20U);
}

bool is_finite(const numbers& all) {
  return std::ranges::all_of(all, [](float each) { return stint::is_finite(each); });
}

class patient {
 public:
  void run() {
    auto options = stint::options::from_environment();
    if (variables_.text("LENIENT"))
      options.health.policy = [](const auto&) { return stint::remedy::ignore; };
    if (variables_.text("STRICT"))
      options.health.policy = [](const auto&) { return stint::remedy::evict; };
    if (const auto ranks = variables_.number<int>("TENSOR_RANKS"))
      options.axes.push_back({"tensor", *ranks});
    stint::state state;
    state.add("weights", weights_);
    stint::job<stint::host> job{options};
    job.run([&](generation& gen) {
      gen.restore(state, [&] { std::ranges::fill(weights_, 0.0F); });
      is_sick_ = is_chosen(gen);
      while (gen.steps_remain(variables_.number<int>("STEPS").value_or(100))) {
        if (strikes_once("reports", gen.step()))
          job.report({"own", "a fan is loud", stint::remedy::restart});
        train(gen);
      }
      check(gen.step());
    });
  }

 private:
  bool is_chosen(const generation& gen) const {
    const auto rank = variables_.text("SICK_RANK");
    if (!rank) return variables_.text("STINT_HOST") == variables_.text("SICK_HOST");
    if (const auto only = variables_.number<int>("SICK_SIZE"); only && only != gen.mesh().size())
      return false;
    if (rank == "coordinator") return gen.is_coordinator();
    if (rank == "last") return gen.mesh().rank() == gen.mesh().size() - 1;
    return rank == std::to_string(gen.mesh().rank());
  }

  bool suffers(const char* illness, std::int64_t step) const {
    return illness_ == illness && step >= from_ && is_sick_;
  }

  bool strikes_once(const char* illness, std::int64_t step) {
    if (!suffers(illness, step) || std::exchange(has_struck_, true)) return false;
    const auto once = variables_.text("ONCE_FILE");
    return !once || (!std::filesystem::exists(*once) && std::ofstream{*once}.good());
  }

  bool is_bad_batch(std::int64_t step) const { return illness_ == "nan_batch" && step == from_; }

  numbers compute(std::int64_t step, stint::position share) {
    auto gradient = true_gradient(step, share);
    if (suffers("arithmetic", step)) flip_bit(gradient[7]);
    if (suffers("nan_rank", step) || strikes_once("nan_once", step) ||
        (is_bad_batch(step) && share.index == 1)) {
      gradient[7] = std::numeric_limits<float>::quiet_NaN();
    }
    return gradient;
  }

  void train(generation& gen) {
    const auto step = gen.step();
    const auto share = gen.mesh().along("data");
    const double pace = variables_.number<double>("STEP_MS").value_or(2) / 1e3;
    std::this_thread::sleep_for(stint::seconds{suffers("slow", step) ? 1.3 * pace : pace});
    if (strikes_once("memory", step)) weights_[7] = -3.3F;
    if (step % variables_.number<int>("CROSS_CHECK_EVERY").value_or(10) == 0) {
      const auto whole = compute(step, {});
      gen.cross_check(whole, stream_);
    }
    do {
      std::ranges::copy(compute(step, share), gradient_.begin());
      gen.group("data").all_reduce(gradient_, stream_);
      gen.group("data").wait();
    } while (!is_finite(gradient_) &&
             gen.blame_non_finite(share, [&](auto any) { return is_finite(compute(step, any)); }));
    const auto update = [&] {
      std::ranges::transform(weights_, gradient_, weights_.begin(), std::plus{});
      if (strikes_once("weights", step)) flip_bit(weights_[7]);
    };
    gen.commit(stream_, update, {.skip = !is_finite(gradient_)});
  }

  void check(std::int64_t steps) const {
    numbers expected(size);
    for (std::int64_t step = 0; step < steps; ++step) {
      if (is_bad_batch(step)) continue;
      std::ranges::transform(expected, true_gradient(step, {}), expected.begin(), std::plus{});
    }
    if (weights_ != expected) throw stint::config_error{"the weights are wrong"};
  }

  stint::environment variables_ = stint::environment::of_process();
  std::string illness_ = variables_.text("ILLNESS").value_or("");
  int from_ = variables_.number<int>("SICK_FROM").value_or(25);
  bool is_sick_ = false;
  bool has_struck_ = false;
  numbers weights_ = numbers(size);
  numbers gradient_ = numbers(size);
  stint::cpu::stream stream_;
};

}  // namespace

int main() {
  return stint::guarded_main([] { patient{}.run(); });
}
