#pragma once

#include <torch/nn.h>
#include <torch/optim.h>

#include <cstdint>
#include <string>
#include <utility>

/// Points on three spirals that wind around each other, each labelled with its spiral.
class spirals {
 public:
  static constexpr std::int64_t classes = 3;

  explicit spirals(torch::Device device) {
    torch::manual_seed(0);
    const auto labels = torch::randint(classes, {count}, torch::kLong);
    const auto radius = 0.1 + torch::rand({count});
    const auto angle = 5 * radius + 2.0944 * labels + 0.2 * torch::randn({count});
    points_ = torch::stack({radius * angle.cos(), radius * angle.sin()}, 1).to(device);
    labels_ = labels.to(device);
  }

  static torch::Tensor draw(std::int64_t batch) {
    return torch::randint(count, {batch}, torch::kLong);
  }

  std::pair<torch::Tensor, torch::Tensor> operator[](const torch::Tensor& indices) const {
    return {points_.index({indices}), labels_.index({indices})};
  }

  double accuracy_of(torch::nn::Sequential& model) const {
    return model->forward(points_).argmax(1).eq(labels_).sum().item<double>() / count;
  }

 private:
  static constexpr std::int64_t count = 4096;

  torch::Tensor points_;
  torch::Tensor labels_;
};

inline torch::nn::Sequential make_classifier(torch::Device device) {
  namespace nn = torch::nn;
  constexpr std::int64_t width = 64;
  nn::Sequential model{nn::Linear{2, width},
                       nn::BatchNorm1d{width},
                       nn::ReLU{},
                       nn::Linear{width, width},
                       nn::ReLU{},
                       nn::Dropout{0.1},
                       nn::Linear{width, spirals::classes}};
  model->to(device);
  return model;
}
