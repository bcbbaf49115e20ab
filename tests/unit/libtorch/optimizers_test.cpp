// Each optimizer's state in a replica, and the optimizers that a replica refuses.
#include "loop.hpp"

namespace test::libtorch {
namespace {

using optimizer_maker = std::function<std::unique_ptr<optim::Optimizer>(const parameters&)>;

template <class Optimizer, class Options>
optimizer_maker with(const Options& options) {
  return [=](const parameters& all) { return std::make_unique<Optimizer>(all, options); };
}

/// It has buffers, a frozen tensor and tied weights. Its learning rate falls with each update, and
/// only an update clears its gradients.
struct trainee {
  explicit trainee(const optimizer_maker& make, std::uint64_t seed = 1) {
    torch::manual_seed(seed);
    const nn::Linear tied{4, 4};
    tied->bias.set_requires_grad(false);
    model = nn::Sequential{tied, nn::BatchNorm1d{4}, nn::Tanh{}, tied};
    optimizer = make({tied->weight, tied->bias, model->parameters()[2], model->parameters()[3]});
  }

  torch::Tensor backward(std::int64_t step) {
    torch::manual_seed(static_cast<std::uint64_t>(step));
    auto loss = (model->forward(torch::randn({8, 4})) - 1).square().mean();
    loss.backward();
    return loss;
  }

  void update() const {
    optimizer->step();
    model.ptr()->zero_grad();
    auto& options = optimizer->param_groups()[0].options();
    options.set_lr(0.9 * options.get_lr());
  }

  bool equals(const trainee& other) const {
    const auto same = [](const auto& one, const auto& another) { return one.equal(another); };
    return std::ranges::equal(model->parameters(), other.model->parameters(), same) &&
           std::ranges::equal(model->buffers(), other.model->buffers(), same);
  }

  nn::Sequential model{nullptr};
  std::unique_ptr<optim::Optimizer> optimizer;
};

/// Step 2 is broken off once, after its forward pass, and step 4 is skipped.
void train_in_a_job(trainee& pupil, const test::scratch_dir& dir, std::int64_t steps) {
  stint::job<stint::host> job{options_for(dir)};
  stint::libtorch::replica replica{job, *pupil.model, *pupil.optimizer};
  job.run([&](auto& gen) {
    replica.restore(gen);
    while (gen.steps_remain(steps)) {
      replica.sum_gradients(gen, pupil.backward(gen.step()));
      if (gen.step() == 2 && gen.number() == 1) throw stint::regroup{"the planted fault"};
      replica.commit(gen, [&] { pupil.update(); }, {.skip = gen.step() == 4});
    }
  });
}

}  // namespace

TEST_CASE("through a fault, a skip and a restart, each optimizer gives the bits of a plain loop") {
  const std::map<std::string, optimizer_maker> all{
      {"Adam", with<optim::Adam>(optim::AdamOptions{0.1}.amsgrad(true))},
      {"AdamW", with<optim::AdamW>(optim::AdamWOptions{0.1})},
      {"SGD", with<optim::SGD>(optim::SGDOptions{0.1})},
      {"Nesterov", with<optim::SGD>(optim::SGDOptions{0.1}.momentum(0.9).nesterov(true))},
      {"RMSprop", with<optim::RMSprop>(optim::RMSpropOptions{0.1}.momentum(0.5).centered(true))},
      {"Adagrad", with<optim::Adagrad>(optim::AdagradOptions{0.1}.lr_decay(0.1))}};
  for (const auto& each : all) {
    CAPTURE(each.first);
    trainee plain{each.second};
    for (const int step : {0, 1, 2, 3, 5, 6, 7, 8}) {
      plain.backward(step);
      plain.update();
    }
    const test::scratch_dir dir;
    trainee first{each.second};
    train_in_a_job(first, dir, 6);
    trainee second{each.second, 2};
    train_in_a_job(second, dir, 9);
    CHECK_FALSE(first.equals(plain));
    CHECK(second.equals(plain));
  }
}

TEST_CASE("two optimizers, a scheduler and a generator end with the plain loop's weights") {
  CHECK(ends_with_plain_weights<loop>());
}

TEST_CASE("what is set before the first restore stays, and later rearranging is refused") {
  const test::scratch_dir dir;
  trainee pupil{
      [](const parameters& all) { return std::make_unique<optim::SGD>(parameters{all[0]}, 0.1); }};
  stint::job<stint::host> job{options_for(dir)};
  stint::libtorch::replica replica{job, *pupil.model, *pupil.optimizer};
  pupil.model->buffers()[0].fill_(5);
  auto gen = job.join().value();
  replica.restore(gen);
  CHECK(pupil.model->buffers()[0].eq(5).all().item<bool>());

  // A gradient that the optimizer does not want is summed too, which moves it to a bucket.
  const auto loss = pupil.backward(0);
  const auto own = pupil.model->parameters()[2].grad();
  replica.sum_gradients(gen, loss);
  CHECK(pupil.model->parameters()[2].grad().data_ptr() != own.data_ptr());

  pupil.model->parameters()[1].set_requires_grad(true);
  CHECK_FAILS(stint::config_error, "been thawed", replica.sum_gradients(gen, loss));
}

TEST_CASE("a checkpoint of release 0.1, which has no generator and no coefficients, is resumed") {
  const auto make = with<optim::SGD>(optim::SGDOptions{0.1}.weight_decay(0.5));
  trainee plain{make};
  const test::scratch_dir dir;
  {
    stint::state state;
    for (const auto& all : {plain.model->named_parameters(), plain.model->named_buffers()}) {
      for (const auto& each : all) {
        if (!each.key().starts_with("3.")) stint::libtorch::add(state, each.key(), each.value());
      }
    }
    double rate = 0.1;
    state.add_small("optimizer.lr.0", rate);
    stint::cpu::stream stream;
    stint::job<stint::host>{options_for(dir)}.run([&](auto& gen) {
      gen.restore(state);
      gen.commit(stream, [] {});
    });
  }
  trainee resumed{make, 2};
  train_in_a_job(resumed, dir, 2);
  plain.backward(1);
  plain.update();
  CHECK(resumed.equals(plain));
}

TEST_CASE("a scheduler or an optimizer that the replica lacks is refused at the first step") {
  struct without_scheduler : loop {
    std::unique_ptr<replica_type> adopt(const stint::job<stint::host>& job) override {
      return std::make_unique<replica_type>(job, model, optimizer, second);
    }
    void after_commit() override { FAIL("the commit has returned"); }
  };
  CHECK_FAILS(stint::config_error, "a scheduler that the replica lacks",
              launch_anew<without_scheduler>());
  struct without_optimizer : without_scheduler {
    std::unique_ptr<replica_type> adopt(const stint::job<stint::host>& job) override {
      return std::make_unique<replica_type>(job, model, optimizer, scheduler);
    }
  };
  CHECK_FAILS(stint::config_error,
              "changed 'branch.weight', which none of the replica's optimizers",
              launch_anew<without_optimizer>());
  struct unregistered : loop {
    torch::Tensor gain = torch::ones({3}, torch::requires_grad().dtype(torch::kDouble));
    optim::Adam third{parameters{gain}};

    torch::Tensor features(const torch::Tensor& x) override { return gain * model.body(x); }
    void update() override { third.step(); }
  };
  CHECK_FAILS(stint::config_error, "that the model has not registered",
              launch_anew<unregistered>());
}

TEST_CASE("what the adapter cannot hold is refused by name") {
  stint::state state;
  CHECK_FAILS(stint::config_error, "'w': a tensor must be dense and contiguous",
              stint::libtorch::add(state, "w", torch::ones({2, 3}).t()));
  CHECK_FAILS(stint::config_error, "no dtype for ComplexFloat",
              stint::libtorch::view_of(torch::ones({2}, torch::kComplexFloat)));
  const test::scratch_dir dir;
  const stint::job<stint::host> job{options_for(dir)};
  const auto hold = [&](const trainee& pupil) {
    const stint::libtorch::replica replica{job, *pupil.model.ptr(), *pupil.optimizer};
  };
  CHECK_FAILS(stint::config_error, "for another optimizer",
              hold(trainee{with<optim::LBFGS>(optim::LBFGSOptions{})}));
  CHECK_FAILS(stint::config_error, "dampening",
              hold(trainee{with<optim::SGD>(optim::SGDOptions{1}.momentum(0.9).dampening(0.1))}));
  const trainee stranger{[](const parameters& /*all*/) {
    return std::make_unique<optim::SGD>(parameters{torch::ones({1})}, 0.1);
  }};
  CHECK_FAILS(stint::config_error, "that the model lacks", hold(stranger));
}

}  // namespace test::libtorch
