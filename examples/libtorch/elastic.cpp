// Trains a classifier for as many steps as its argument says.
#include <iostream>
#include <stint/adapters/libtorch.hpp>

#include "spirals.hpp"

struct trainer {
  static constexpr std::int64_t batch = 96;

  stint::job<stint::host> job{stint::options::from_environment()};
  torch::Device device = stint::libtorch::device_of(job.device());
  spirals data{device};
  torch::nn::Sequential model = make_classifier(device);
  torch::optim::AdamW optimizer{model->parameters(), 3e-3};
  torch::optim::StepLR scheduler{optimizer, 70, 0.9};
  stint::libtorch::replica<stint::host> replica{job, *model, optimizer, scheduler};

  void update() {
    optimizer.step();
    scheduler.step();
  }

  void train(auto& gen, std::int64_t steps) {
    replica.restore(gen);
    model->train();
    while (gen.steps_remain(steps)) {
      auto samples = spirals::draw(batch);
      samples = samples.tensor_split(gen.mesh().size())[gen.mesh().rank()];
      const auto [points, labels] = data[samples];
      const auto scores = model->forward(points);
      const auto loss = torch::cross_entropy_loss(scores, labels, {}, at::Reduction::Sum) / batch;
      optimizer.zero_grad();
      loss.backward();
      const double total = replica.sum_gradients(gen, loss);
      torch::nn::utils::clip_grad_norm_(model->parameters(), 1.0);
      replica.commit(gen, [&] { update(); }, {.loss = total});
    }
    model->eval();
    std::cout << "accuracy " + std::to_string(data.accuracy_of(model)) + "\n";
  }
};

int main(int argc, char** argv) {
  const std::int64_t steps = argc > 1 ? std::strtoll(argv[1], nullptr, 10) : 500;
  return stint::guarded_main([&] {
    trainer mine;
    mine.job.run([&](auto& gen) { mine.train(gen, steps); });
  });
}
