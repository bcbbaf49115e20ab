// A LibTorch loop that runs with stint or without, in jobs whose ranks are threads.
#pragma once

#include <torch/nn.h>

#include <stint/adapters/libtorch.hpp>

#include "../support.hpp"

namespace test::libtorch {

namespace nn = torch::nn;
namespace optim = torch::optim;

using parameters = std::vector<torch::Tensor>;

inline stint::options options_for(const test::scratch_dir& dir, int ranks = 1) {
  stint::options setup;
  setup.run_dir = dir.path();
  setup.ranks = setup.min_ranks = ranks;
  setup.bind = setup.tune_nccl = false;
  setup.health.checks.depth = stint::check_depth::none;
  return setup;
}

struct network : nn::Module {
  nn::Linear body = register_module("body", nn::Linear{3, 3});
  nn::Linear branch = register_module("branch", nn::Linear{3, 3});
  nn::Linear head = register_module("head", nn::Linear{3, 1});
  torch::Tensor seen = register_buffer("seen", torch::zeros({}));

  network() { to(torch::kDouble); }
};

/// One process's part in a loop that can run with stint or without. A test overrides what it
/// varies.
struct loop {
  using replica_type = stint::libtorch::replica<stint::host>;

  network model;
  optim::AdamW optimizer{model.body->parameters(), optim::AdamWOptions{0.05}.weight_decay(0.2)};
  optim::SGD second{{model.branch->parameters(), model.head->parameters()},
                    optim::SGDOptions{0.05}.momentum(0.9)};
  optim::StepLR scheduler{optimizer, 4, 0.5};
  /// Threads cannot share the default one.
  at::Generator generator = at::detail::createCPUGenerator(7);
  std::int64_t step = 0;
  stint::position share{0, 1};
  std::function<void(const torch::Tensor&)> sum = [](const torch::Tensor& /*loss*/) {};

  virtual ~loop() = default;

  virtual std::unique_ptr<replica_type> adopt(const stint::job<stint::host>& job) {
    return std::make_unique<replica_type>(job, model, optimizer, second, scheduler, generator);
  }

  virtual void before_loop() {}
  virtual void after_commit() {}
  virtual torch::Tensor draw() { return torch::randn({7, 3}, generator, torch::kDouble); }
  virtual torch::Tensor features(const torch::Tensor& x) { return model.branch(model.body(x)); }

  virtual torch::Tensor loss_of(const torch::Tensor& output, const torch::Tensor& target) {
    return torch::mse_loss(output, target, at::Reduction::Sum) / 7;
  }

  virtual void compute() {
    model.zero_grad();
    sum(backward());
  }

  virtual void update() {
    optimizer.step();
    second.step();
    scheduler.step();
  }

  torch::Tensor draw_share() {
    return draw().tensor_split(share.count)[static_cast<std::size_t>(share.index)];
  }

  torch::Tensor backward() { return backward(draw_share()); }

  torch::Tensor backward(const torch::Tensor& x) {
    auto loss = loss_of(model.head(features(x).tanh()), x.sum(1, true).sin());
    loss.backward();
    return loss;
  }

  void set_rate(double rate) { second.param_groups()[0].options().set_lr(rate); }

  torch::Tensor weights() const {
    return nn::utils::parameters_to_vector(model.parameters()).detach();
  }

  void run_plainly(std::int64_t steps) {
    before_loop();
    for (; step < steps; ++step) {
      compute();
      update();
      after_commit();
    }
  }

  /// Step 3 is broken off once, after its sums.
  void run_in_a_job(const stint::options& setup, std::int64_t steps) {
    stint::job<stint::host> job{setup};
    const auto replica = adopt(job);
    job.run([&](auto& gen) {
      replica->restore(gen);
      share = gen.mesh().along("data");
      sum = [&](const torch::Tensor& loss) { replica->sum_gradients(gen, loss); };
      step = gen.step();
      before_loop();
      while (gen.steps_remain(steps)) {
        step = gen.step();
        compute();
        if (step == 3 && gen.number() == 1) throw stint::regroup{"the planted fault"};
        replica->commit(gen, [&] { update(); });
        after_commit();
      }
    });
  }
};

/// Gives `sum_gradients` a loss without a graph, as a loop does that adds up its micro-batches'.
template <class Loop>
struct detaching : Loop {
  void before_loop() override {
    this->sum = [inner = this->sum](const torch::Tensor& loss) { inner(loss.detach()); };
  }
};

template <class Loop>
struct unchecked : Loop {
  std::unique_ptr<loop::replica_type> adopt(const stint::job<stint::host>& job) override {
    auto replica = Loop::adopt(job);
    replica->disable_loop_checks();
    return replica;
  }
};

template <class Loop>
std::unique_ptr<Loop> fresh() {
  torch::manual_seed(1);
  return std::make_unique<Loop>();
}

template <class Loop>
std::vector<std::unique_ptr<Loop>> launch(const test::scratch_dir& dir, int ranks,
                                          std::int64_t steps) {
  std::vector<std::unique_ptr<Loop>> all(static_cast<std::size_t>(ranks));
  std::ranges::generate(all, fresh<Loop>);
  test::on_ranks(ranks, [&](int thread) {
    all[static_cast<std::size_t>(thread)]->run_in_a_job(options_for(dir, ranks), steps);
  });
  return all;
}

/// Runs the loop through a fault, and a restart with another number of ranks.
template <class Loop>
bool ends_with_plain_weights(int first_ranks = 3, int later_ranks = 2) {
  const auto plain = fresh<Loop>();
  plain->run_plainly(11);
  const test::scratch_dir dir;
  launch<Loop>(dir, first_ranks, 6);
  return std::ranges::all_of(launch<Loop>(dir, later_ranks, 11), [&](const auto& each) {
    return each->weights().allclose(plain->weights(), 0, 1e-10);
  });
}

template <class Loop>
void launch_anew(std::int64_t steps = 6) {
  const test::scratch_dir dir;
  launch<Loop>(dir, 1, steps);
}

/// Launches two ranks for a refusal. No launcher stops a rank that sees the other one leave first,
/// so it goes on alone.
template <class Loop>
void launch_pair(std::int64_t steps = 2, const test::scratch_dir& dir = {}) {
  auto setup = options_for(dir, 2);
  setup.min_ranks = 1;
  const std::array all{fresh<Loop>(), fresh<Loop>()};
  test::on_ranks(
      2, [&](int thread) { all.at(static_cast<std::size_t>(thread))->run_in_a_job(setup, steps); });
}

}  // namespace test::libtorch
