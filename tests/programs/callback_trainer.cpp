// A trainer inside a framework that owns the loop, calls hooks that must not throw, and runs
// backward on a thread of its own. Nothing here could be wrapped in `job.run`.
#include <optional>
#include <string>
#include <thread>

#include "sample_sum.hpp"

namespace {

struct hooks {
  void* user;
  bool (*before_step)(void*) noexcept;
  void (*during_backward)(void*) noexcept;
  void (*after_step)(void*) noexcept;
};

void framework_fit(const hooks& calls) {
  while (calls.before_step(calls.user)) {
    std::this_thread::sleep_for(sample_sum::step_time());
    std::thread{calls.during_backward, calls.user}.join();
    calls.after_step(calls.user);
  }
}

class elastic_plugin {
 public:
  explicit elastic_plugin(std::int64_t steps) : steps_{steps} {}

  bool before_step() {
    while (true) try {
        if (!gen_) {
          gen_ = job_.join();
          if (!gen_) return false;
          gen_->restore(model_.state);
          model_.check(gen_->step());
        }
        if (gen_->steps_remain(steps_)) return true;
        model_.check(steps_);
        gen_->finish();
        return false;
      } catch (const stint::regroup&) {
        gen_.reset();
      }
  }

  void during_backward() {
    if (!gen_) return;
    model_.backward(gen_->mesh());
    gen_->world().all_reduce(model_.gradient.view(), model_.stream);
  }

  void after_step() try {
    if (gen_) gen_->commit(model_.stream, [&] { model_.update(); });
  } catch (const stint::regroup&) {
    gen_.reset();
  }

 private:
  std::int64_t steps_;
  stint::options options_ = stint::options::from_environment();
  device_type device_ = device_type::for_local_rank(options_.local_rank);
  sample_sum model_{device_};
  stint::job<backend> job_{options_, device_};
  std::optional<stint::generation<backend>> gen_;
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
