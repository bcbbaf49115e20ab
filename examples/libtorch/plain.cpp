// Trains a classifier for as many steps as its argument says.
#include <iostream>

#include "spirals.hpp"

struct trainer {
  static constexpr std::int64_t batch = 96;

  torch::Device device = torch::kCPU;
  spirals data{device};
  torch::nn::Sequential model = make_classifier(device);
  torch::optim::AdamW optimizer{model->parameters(), 3e-3};
  torch::optim::StepLR scheduler{optimizer, 70, 0.9};

  void update() {
    optimizer.step();
    scheduler.step();
  }

  void train(std::int64_t steps) {
    model->train();
    for (std::int64_t step = 0; step < steps; ++step) {
      auto samples = spirals::draw(batch);
      const auto [points, labels] = data[samples];
      const auto scores = model->forward(points);
      const auto loss = torch::cross_entropy_loss(scores, labels, {}, at::Reduction::Sum) / batch;
      optimizer.zero_grad();
      loss.backward();
      torch::nn::utils::clip_grad_norm_(model->parameters(), 1.0);
      update();
    }
    model->eval();
    std::cout << "accuracy " + std::to_string(data.accuracy_of(model)) + "\n";
  }
};

int main(int argc, char** argv) {
  const std::int64_t steps = argc > 1 ? std::strtoll(argv[1], nullptr, 10) : 500;
  trainer{}.train(steps);
}
