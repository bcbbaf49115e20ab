// The LibTorch adapter, in jobs of one rank.
#include <torch/nn.h>

#include <stint/adapters/libtorch.hpp>
#include <stint/checkpoint/pretrained.hpp>

#include "support.hpp"

namespace nn = torch::nn;
namespace optim = torch::optim;

namespace {

using parameters = std::vector<torch::Tensor>;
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

stint::options options_for(const test::scratch_dir& dir) {
  stint::options setup;
  setup.run_dir = dir.path();
  setup.health.checks.depth = stint::check_depth::none;
  return setup;
}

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

TEST_CASE("tensors keep their shapes and dtypes in a checkpoint") {
  const test::scratch_dir dir;
  const auto source = torch::arange(6).view({2, 3});
  const std::map<std::string, torch::Tensor> tensors{{"BF16", source.to(torch::kBFloat16)},
                                                     {"BOOL", source.to(torch::kBool)},
                                                     {"F16", source.to(torch::kHalf)},
                                                     {"F8_E4M3", source.to(torch::kFloat8_e4m3fn)},
                                                     {"I64", source},
                                                     {"I8", source.to(torch::kChar)}};
  stint::state state;
  for (const auto& [name, tensor] : tensors) stint::libtorch::add(state, name, tensor);
  stint::checkpointer<stint::cpu> checkpoints{dir.store()};
  stint::cpu::stream stream;
  checkpoints.save(state, {}, {1, 1}, stream);
  checkpoints.flush();
  const auto stored = stint::list_tensors(dir.store(), stint::list_checkpoints(dir.store())[0].key);
  CHECK(stored.size() == tensors.size());
  for (const auto& each : stored) {
    CHECK((each.type == each.name && each.shape == stint::dims{2, 3}));
  }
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
