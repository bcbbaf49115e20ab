// A job with the standard components and one of its own, which ends the run once the loss has
// stayed low for a while.
#include "line_fit.hpp"

/// What must outlast a fault, and so is part of the state.
struct convergence {
  std::int64_t good_steps = 0;  // In a row.
};

class early_stopping : public stint::component {
 public:
  static constexpr auto name = "early stopping";

  explicit early_stopping(convergence& progress) : progress_{&progress} {}

  // A small value that changes here is committed with the step, and rolled back if the step fails.
  void before_vote(stint::generation_context& /*gen*/, const stint::step_report& report,
                   stint::step_vote& mine) override {
    progress_->good_steps = report.loss.value_or(1) < 1e-6 ? progress_->good_steps + 1 : 0;
    mine.raise(stint::step_vote::stop, progress_->good_steps >= 20);
  }

  void annotate(stint::event& news, const stint::step_vote& /*vote*/) override {
    if (news.name == "step") news.fields["good_steps"] = progress_->good_steps;
  }

  void finish(stint::generation_context& gen) override {
    if (gen.ranks().all("converged", progress_->good_steps >= 20)) {
      gen.record("converged", {{"step", gen.step()}});
    }
  }

 private:
  convergence* progress_;
};

int main() {
  return stint::guarded_main([] {
    line_fit model;
    convergence progress;
    model.state.add_small("convergence", progress);

    const auto options = stint::options::from_environment();
    stint::job<stint::host> job{options, stint::components::standard(options),
                                early_stopping{progress}};
    job.run([&](auto& gen) { model.train(gen); });
  });
}
