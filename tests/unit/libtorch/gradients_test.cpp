// Sums of gradients: unused parameters, micro-batches and clipping.
#include "loop.hpp"

namespace test::libtorch {
namespace {

/// The branch is used in every fourth step, and then by one sample, which only the first rank has.
struct rarely_branching : loop {
  torch::Tensor features(const torch::Tensor& x) override {
    auto hidden = model.body(x);
    if (step % 4 != 1 || share.index != 0) return hidden;
    return torch::cat({model.branch(hidden.slice(0, 0, 1)), hidden.slice(0, 1)});
  }
};

/// Calls `before_sum` between the backward pass and the sum.
struct preprocessing : loop {
  virtual void before_sum() = 0;

  void compute() override {
    model.zero_grad();
    const auto loss = backward();
    before_sum();
    sum(loss);
  }
};

/// No rank's gradients come near the limit.
struct clipping_norm : preprocessing {
  void before_sum() override { nn::utils::clip_grad_norm_(model.parameters(), 1e6); }
};

/// Does `change` to the gradient of 'body.weight' before each sum, from the step `first` on.
struct changing : preprocessing {
  static inline std::function<void(torch::Tensor& gradient)> change;
  static inline std::int64_t first = 0;

  void before_sum() override {
    if (step >= first) change(model.body->weight.mutable_grad());
  }
};

using changes = std::map<std::string, decltype(changing::change)>;

double norm_of(const torch::Tensor& gradient) { return gradient.norm().item<double>(); }

}  // namespace

TEST_CASE("a gradient that no rank has is left undefined, and zeros that a loop keeps are kept") {
  CHECK(ends_with_plain_weights<rarely_branching>());
  struct keeping_zeros : rarely_branching {
    void compute() override {
      optimizer.zero_grad(false);
      model.zero_grad(false);
      sum(backward());
    }
  };
  CHECK(ends_with_plain_weights<keeping_zeros>());
}

TEST_CASE("micro-batches count once, however often their gradients are summed") {
  struct summing_each : loop {
    bool is_first = true;

    torch::Tensor features(const torch::Tensor& x) override {
      return is_first ? loop::features(x) : model.body(x);
    }

    void compute() override {
      model.zero_grad();
      for (const int micro_batch : {0, 1, 2}) {
        is_first = micro_batch == 0;
        sum(backward());
        nn::utils::clip_grad_norm_(model.parameters(), 0.5);
      }
    }
  };
  CHECK(ends_with_plain_weights<summing_each>());
}

TEST_CASE("gradients that are not summed, or that outlast a commit, are refused") {
  struct never_summing : loop {
    void compute() override { backward(); }
  };
  CHECK_FAILS(stint::config_error, "'body.weight' is this rank's alone",
              launch_anew<never_summing>());
  struct late_backward : loop {
    void update() override { backward(); }
  };
  CHECK_FAILS(stint::config_error, "is this rank's alone", launch_anew<late_backward>());
  struct never_clearing : loop {
    void compute() override { sum(backward()); }
  };
  CHECK_FAILS(stint::config_error, "'body.weight' accumulates across commits",
              launch_anew<never_clearing>());
}

TEST_CASE("clipping before the sum is refused on several ranks, even below the limit") {
  const auto* const refusal = "'body.weight' has been clipped";
  CHECK_FAILS(stint::config_error, refusal, launch_pair<clipping_norm>());
  CHECK_FAILS(stint::config_error, refusal, launch_pair<detaching<clipping_norm>>());
  struct clipping_values : preprocessing {
    void before_sum() override { nn::utils::clip_grad_value_(model.body->weight, 1e6); }
  };
  CHECK_FAILS(stint::config_error, refusal, launch_pair<clipping_values>());

  const test::scratch_dir dir;
  CHECK_NOTHROW(launch<clipping_norm>(dir, 1, 2));
}

TEST_CASE("a change by hand that does not commute with the sum is refused by name") {
  using torch::Tensor;
  const changes all{
      {"clamp_", [](Tensor& g) { g.clamp_(-1e6, 1e6); }},
      {"through data", [](Tensor& g) { g.data().clamp_max_(1e6); }},
      {"replaced", [](Tensor& g) { g = g.clamp(-1e6, 1e6); }},
      {"copied", [](Tensor& g) { g.copy_(g.sign()); }},
      {"out", [](Tensor& g) { torch::tanh_out(g, g); }},
      {"foreach", [](Tensor& g) { torch::_foreach_clamp_max_({g}, 1e6); }},
      {"normalised", [](Tensor& g) { g.div_(g.norm()); }},
      {"small ones dropped", [](Tensor& g) { g.masked_fill_(g.abs() < 1e-9, 0); }},
      {"decayed", [](Tensor& g) { g.add_(torch::ones_like(g), 0.1); }},
      {"below its limit", [](Tensor& g) { g.mul_(std::min(1.0, 1e6 / norm_of(g))); }},
      {"above its limit", [](Tensor& g) { g.data().mul_(std::min(1.0, 1e-6 / norm_of(g))); }}};
  changing::first = 0;
  for (const auto& each : all) {
    CAPTURE(each.first);
    changing::change = each.second;
    CHECK_FAILS(stint::config_error, "the gradient of 'body.weight' has been",
                launch_pair<changing>(1));
  }
  struct hooked : loop {
    void before_loop() override {
      model.head->bias.register_hook([](const Tensor& g) { return g.clamp(-1e6, 1e6); });
    }
  };
  CHECK_FAILS(stint::config_error, "'head.bias' has been clipped or otherwise changed by `clamp`",
              launch_pair<hooked>(1));
}

TEST_CASE("a change that begins late is refused in its first step, or works") {
  changing::first = 9;
  changing::change = [](torch::Tensor& g) { g.clamp_(-1e6, 1e6); };
  CHECK_FAILS(stint::config_error, "changed by `clamp`", launch_pair<changing>(10));
  changing::first = 10;
  changing::change = [](torch::Tensor& g) { g.mul_(torch::eye(3, torch::kDouble)); };
  CHECK(ends_with_plain_weights<changing>());

  // The norm is read in each step, and only one rank's exceeds the limit.
  struct spiking : preprocessing {
    void before_sum() override {
      const auto gradient = model.body->weight.grad().data();
      const double norm = norm_of(gradient);
      if (step == 9 && share.index == 1) gradient.mul_(1e-3 / norm);
    }
  };
  CHECK_FAILS(stint::config_error, "scaled by another factor", launch_pair<spiking>(10));
}

TEST_CASE("a change by hand that commutes with the sum ends with the plain loop's weights") {
  using torch::Tensor;
  const changes all{
      {"replaced", [](Tensor& g) { g = -g / 4; }},
      {"masked", [](Tensor& g) { g.mul_(torch::eye(3).type_as(g)); }},
      {"by one", [](Tensor& g) { g.div_(1); }},
      {"foreach", [](Tensor& g) { torch::_foreach_mul_({g}, 0.5); }},
      {"centred", [](Tensor& g) { g -= g.mean(1, true); }},
      {"a row frozen", [](Tensor& g) { g[0].zero_(); }},
      {"a column frozen", [](Tensor& g) { g.index_put_({"...", 1}, 0); }},
      {"logged", [](Tensor& g) { g.mul_(norm_of(g) < 0 ? 0 : 0.5); }},
      {"unscaled", [](Tensor& g) { g.div_(g.isfinite().all().item<bool>() ? 1 : 2); }}};
  changing::first = 0;
  for (const auto& each : all) {
    CAPTURE(each.first);
    changing::change = each.second;
    CHECK(ends_with_plain_weights<changing>());
  }
  struct hooked : rarely_branching {
    hooked() {
      const auto mask = [this](const Tensor& g) {
        return 2 * g * (model.branch->weight.abs() > 0.1);
      };
      model.branch->weight.register_hook(mask);
    }
  };
  CHECK(ends_with_plain_weights<hooked>());
}

TEST_CASE("gradients may be measured, scaled and masked before the sum") {
  struct linear : preprocessing {
    void before_sum() override {
      const auto factor = torch::full({}, 0.5, torch::kDouble);
      for (const auto& each : model.parameters()) {
        each.grad().norm().clamp(0, 1);
        each.grad().mul_(factor).div_(3);
      }
      model.body->weight.grad().mul_(torch::eye(3, torch::kDouble));
    }
  };
  CHECK(ends_with_plain_weights<linear>());
}

TEST_CASE("a loop may clip other tensors, each sample's gradient, or anything if it says so") {
  struct clipping_another : preprocessing {
    void before_sum() override {
      const auto other = torch::ones({2}, torch::requires_grad());
      other.sum().backward();
      nn::utils::clip_grad_norm_(other, 0.1);
      nn::utils::clip_grad_value_(other, 0.1);
    }
  };
  CHECK(ends_with_plain_weights<clipping_another>());
  struct clipping_samples : loop {
    void compute() override {
      const auto all = model.parameters();
      parameters totals;
      for (const auto& each : all) totals.push_back(torch::zeros_like(each));
      torch::Tensor loss;
      for (const auto& sample : draw_share().split(1)) {
        model.zero_grad();
        loss = backward(sample);
        nn::utils::clip_grad_norm_(all, 0.01);
        for (std::size_t i = 0; i < all.size(); ++i) totals[i] += all[i].grad();
      }
      for (std::size_t i = 0; i < all.size(); ++i) all[i].grad().copy_(totals[i]);
      sum(loss);
    }
  };
  CHECK(ends_with_plain_weights<clipping_samples>());
  CHECK(ends_with_plain_weights<unchecked<clipping_norm>>());
}

}  // namespace test::libtorch
