// A trainer inside a framework that owns the loop, calls hooks that must not throw, and runs
// backward on a thread of its own. Nothing here could be wrapped in `job.run`.
#include <array>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <stint/stint.hpp>
#include <string>
#include <thread>

namespace {

struct hooks {
  void* user;
  bool (*before_step)(void*) noexcept;
  void (*during_backward)(void*) noexcept;
  void (*after_step)(void*) noexcept;
};

void framework_fit(const hooks& calls) {
  while (calls.before_step(calls.user)) {
    std::this_thread::sleep_for(std::chrono::milliseconds{2});
    std::thread{calls.during_backward, calls.user}.join();
    calls.after_step(calls.user);
  }
}

/// Learns the sum of all the samples that were dealt, which a lost or repeated one would change.
class elastic_plugin {
 public:
  explicit elastic_plugin(std::int64_t steps) : steps_{steps} {
    state_.add("total", total_);
    sampler_.add_to(state_);
  }

  bool before_step() {
    while (true) try {
        if (!gen_) {
          gen_ = job_.join();
          if (!gen_) return false;
          gen_->restore(state_);
          check(gen_->step());
        }
        if (gen_->steps_remain(steps_)) return true;
        check(steps_);
        gen_->finish();
        return false;
      } catch (const stint::regroup&) {
        gen_.reset();
      }
  }

  void during_backward() {
    if (!gen_) return;
    gradient_ = {sum_of(sampler_.next(batch, gen_->mesh().along("data")))};
    gen_->world().all_reduce(gradient_, stream_);
  }

  void after_step() try {
    if (gen_) gen_->commit(stream_, [&] { total_[0] += gradient_[0]; });
  } catch (const stint::regroup&) {
    gen_.reset();
  }

 private:
  static constexpr std::int64_t batch = 10;
  static constexpr std::uint64_t samples = 1'000'003;

  static std::uint64_t sum_of(const std::vector<std::uint64_t>& dealt) {
    return std::accumulate(dealt.begin(), dealt.end(), std::uint64_t{});
  }

  void check(std::int64_t step) const {
    if (total_[0] != sum_of(stint::sampler{samples, 1}.next(batch * step, {}))) std::abort();
  }

  std::int64_t steps_;
  std::array<std::uint64_t, 1> total_{};
  std::array<std::uint64_t, 1> gradient_{};
  stint::sampler sampler_{samples, 1};
  stint::state state_;
  stint::cpu::stream stream_;
  stint::job<stint::host> job_{stint::options::from_environment()};
  std::optional<stint::generation<stint::host>> gen_;
};

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    elastic_plugin plugin{argc > 1 ? std::stoll(argv[1]) : 1};
    // NOLINTBEGIN(bugprone-exception-escape): an escaping exception ends the process and the test.
    framework_fit({&plugin,
                   [](void* p) noexcept { return static_cast<elastic_plugin*>(p)->before_step(); },
                   [](void* p) noexcept { static_cast<elastic_plugin*>(p)->during_backward(); },
                   [](void* p) noexcept { static_cast<elastic_plugin*>(p)->after_step(); }});
    // NOLINTEND(bugprone-exception-escape)
  });
}
