// Whether the ranks' losses add up to the plain loop's.
#include "loop.hpp"

namespace test::libtorch {
namespace {

/// Accumulates the means of several micro-batches, each of which splits evenly over the ranks.
struct accumulating : loop {
  int micro_batches = 3;

  virtual torch::Tensor scale(const torch::Tensor& mean) { return mean / micro_batches; }

  torch::Tensor draw() override { return loop::draw().slice(0, 0, 6); }

  torch::Tensor loss_of(const torch::Tensor& output, const torch::Tensor& target) override {
    return scale(torch::mse_loss(output, target));
  }

  void compute() override {
    model.zero_grad();
    auto total = backward();
    for (int i = 1; i < micro_batches; ++i) total = total + backward();
    sum(total);
  }
};

}  // namespace

TEST_CASE("a loss that is not a share of the global batch's is refused on several ranks") {
  struct averaging : loop {
    torch::Tensor loss_of(const torch::Tensor& output, const torch::Tensor& target) override {
      return torch::mse_loss(output, target);
    }
  };
  CHECK_FAILS(stint::config_error, "divide it by the global batch", launch_pair<averaging>());
  CHECK_FAILS(stint::config_error, "divide it by the global batch",
              launch_pair<detaching<averaging>>());
  CHECK(ends_with_plain_weights<averaging>(1, 1));
  struct averaging_by_hand : loop {
    torch::Tensor loss_of(const torch::Tensor& output, const torch::Tensor& target) override {
      return (output - target).square().sum() / output.size(0);
    }
  };
  CHECK_FAILS(stint::config_error, "divide it by the global batch",
              launch_pair<averaging_by_hand>());
  struct penalised : loop {
    torch::Tensor loss_of(const torch::Tensor& output, const torch::Tensor& target) override {
      return loop::loss_of(output, target) + output.abs().mean();
    }
  };
  CHECK_FAILS(stint::config_error, "divide it by the global batch", launch_pair<penalised>());
  struct unsplit : loop {
    void before_loop() override { share = {0, 1}; }
  };
  CHECK_FAILS(stint::config_error, "its own share of the batch", launch_pair<unsplit>());
}

TEST_CASE("a mean that is divided only by the number of micro-batches is refused") {
  CHECK_FAILS(stint::config_error, "divide it by the global batch", launch_pair<accumulating>());
  struct summing_each : accumulating {
    void compute() override {
      model.zero_grad();
      for (int i = 0; i < micro_batches; ++i) sum(backward());
    }
  };
  CHECK_FAILS(stint::config_error, "divide it by the global batch", launch_pair<summing_each>());
}

TEST_CASE("so is one over as many micro-batches as ranks, or a multiple of that") {
  struct two : accumulating {
    two() { micro_batches = 2; }
  };
  CHECK_FAILS(stint::config_error, "divide it by the global batch", launch_pair<two>());
  struct four : accumulating {
    four() { micro_batches = 4; }
    torch::Tensor scale(const torch::Tensor& mean) override { return 0.25 * mean; }
  };
  CHECK_FAILS(stint::config_error, "divide it by the global batch", launch_pair<detaching<four>>());

  // The run has been right for as long as it had one rank.
  const test::scratch_dir dir;
  launch<two>(dir, 1, 2);
  CHECK_FAILS(stint::config_error, "divide it by the global batch", launch_pair<two>(4, dir));
}

TEST_CASE("a mean that is scaled for the number of ranks is accepted") {
  struct dividing_by_both : accumulating {
    torch::Tensor scale(const torch::Tensor& mean) override {
      return mean / micro_batches / share.count;
    }
  };
  CHECK(ends_with_plain_weights<dividing_by_both>());
  struct summing : accumulating {
    summing() { micro_batches = 2; }
    torch::Tensor loss_of(const torch::Tensor& output, const torch::Tensor& target) override {
      return torch::mse_loss(output, target, at::Reduction::Sum) / 6;
    }
  };
  CHECK(ends_with_plain_weights<summing>(2, 3));
  // On two ranks, this graph is that of the mistake with two micro-batches, so the run must have
  // passed on another number of ranks.
  struct dividing_by_ranks : accumulating {
    dividing_by_ranks() { micro_batches = 2; }
    torch::Tensor scale(const torch::Tensor& mean) override { return mean / share.count; }
  };
  CHECK(ends_with_plain_weights<dividing_by_ranks>(3, 2));
  CHECK(ends_with_plain_weights<dividing_by_ranks>(1, 2));
  CHECK(ends_with_plain_weights<unchecked<dividing_by_ranks>>(2, 3));
}

TEST_CASE("means that the ranks deal out among themselves are accepted") {
  // On three ranks, the first makes four backward passes, and divides by four.
  struct dealing : accumulating {
    dealing() { micro_batches = 4; }

    void compute() override {
      model.zero_grad();
      torch::Tensor loss;
      for (int i = 0; i < micro_batches; ++i) {
        const auto x = draw();
        if (i % share.count == share.index) loss = backward(x) + backward(-x);
      }
      sum(loss);
    }
  };
  CHECK(ends_with_plain_weights<dealing>());
  struct penalised_once : loop {
    torch::Tensor loss_of(const torch::Tensor& output, const torch::Tensor& target) override {
      const auto loss = loop::loss_of(output, target);
      return share.index == 0 ? loss + model.head->weight.square().mean() : loss;
    }
  };
  CHECK(ends_with_plain_weights<penalised_once>());
}

}  // namespace test::libtorch
