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
  const auto* const refusal = "'body.weight' has been clipped before its sum";
  CHECK_FAILS(stint::config_error, refusal, launch_pair<clipping_norm>());
  struct clipping_values : preprocessing {
    void before_sum() override { nn::utils::clip_grad_value_(model.body->weight, 1e6); }
  };
  CHECK_FAILS(stint::config_error, refusal, launch_pair<clipping_values>());

  const test::scratch_dir dir;
  CHECK_NOTHROW(launch<clipping_norm>(dir, 1, 2));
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

TEST_CASE("a loop may clip other tensors, each sample's gradient, or anything if it detaches") {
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
  struct detaching : clipping_norm {
    void before_loop() override {
      sum = [inner = sum](const torch::Tensor& loss) { inner(loss.detach()); };
    }
  };
  CHECK(ends_with_plain_weights<detaching>());
}

}  // namespace test::libtorch
