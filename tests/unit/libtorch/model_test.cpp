// A model's parameters, buffers and training modes, and the changes to them that are refused.
#include "loop.hpp"

namespace test::libtorch {
namespace {

/// `mistake` is made after the second commit.
void launch_with(const std::function<void(loop&)>& mistake) {
  struct mistaken : loop {
    std::function<void(loop&)> mistake;
    void after_commit() override {
      if (step == 1) mistake(*this);
    }
  } only;
  only.mistake = mistake;
  const test::scratch_dir dir;
  only.run_in_a_job(options_for(dir), 3);
}

/// Its features are shifted by a moving average of a bias.
struct averaging : loop {
  torch::Tensor average = torch::zeros({3}, torch::kDouble);

  torch::Tensor features(const torch::Tensor& x) override { return loop::features(x) + average; }

  void update() override {
    loop::update();
    average.lerp_(model.body->bias.detach(), 0.5);
  }
};

}  // namespace

TEST_CASE("what a loop changes between commits is refused by name") {
  const std::map<std::string, std::function<void(loop&)>> mistakes{
      {"scheduler has been stepped outside commit", [](loop& it) { it.scheduler.step(); }},
      {"options has changed after commit", [](loop& it) { it.set_rate(1); }},
      {"'body.weight' has changed outside commit", [](loop& it) { it.optimizer.step(); }},
      {"'body.bias' has been frozen", [](loop& it) { it.model.body->bias.requires_grad_(false); }},
      {"'head.weight' has moved", [](loop& it) { it.model.head->to(torch::kFloat); }},
      {"'seen' has got another shape", [](loop& it) { it.model.seen.resize_({2}); }},
      {"buffer 'seen' has been assigned", [](loop& it) { it.model.seen = it.model.seen + 1; }},
      {"'late' has been added",
       [](loop& it) { it.model.register_parameter("late", torch::ones({1})); }},
      {"'head.weight' has been added or replaced",
       [](loop& it) {
         it.model.head = it.model.replace_module("head", nn::Linear{3, 1});
         it.model.head->to(torch::kDouble);
       }},
      {"optimizer2 has been loaded, reset", [](loop& it) { it.second.state().clear(); }}};
  for (const auto& each : mistakes) {
    // A moved parameter would otherwise fail in forward first.
    const auto then_sum = [&](loop& it) {
      each.second(it);
      it.model.zero_grad();
      it.sum(torch::zeros({}));
    };
    CHECK_FAILS(stint::config_error, each.first.c_str(), launch_with(then_sum));
  }
}

TEST_CASE("a parameter that the update moves is refused, and that step is not saved") {
  struct moving : loop {
    void update() override { model.head->bias.set_data(model.head->bias.clamp(0, 1).detach()); }
  };
  const test::scratch_dir dir;
  CHECK_FAILS(stint::config_error, "'head.bias' has moved", launch<moving>(dir, 1, 2));
  CHECK(stint::list_checkpoints(dir.store()).empty());
}

TEST_CASE("buffers are the first rank's at each commit, also if they change after the sum") {
  struct counting : loop {
    void compute() override {
      loop::compute();
      model.seen += 1 + share.index;
    }
  };
  const test::scratch_dir dir;
  for (const auto& each : launch<counting>(dir, 2, 6)) CHECK(each->model.seen.item<double>() == 6);
}

TEST_CASE("a tensor that carries earlier weights' results is refused unless it is restored") {
  CHECK_FAILS(stint::config_error, "a tensor of shape [3] that was computed from an earlier step's",
              launch_anew<averaging>(3));
  struct recurrent : loop {
    torch::Tensor hidden = torch::zeros({1, 3}, torch::kDouble);

    torch::Tensor features(const torch::Tensor& x) override {
      auto next = loop::features(x + hidden);
      hidden = next.detach().mean(0, true);
      return next;
    }
  };
  CHECK_FAILS(stint::config_error, "a tensor of shape [1, 3]", launch_anew<recurrent>(2));
  CHECK_NOTHROW(launch_anew<unchecked<recurrent>>());

  struct registered : averaging {
    registered() { model.register_buffer("average", average); }
  };
  CHECK(ends_with_plain_weights<registered>());
  struct copied : averaging {
    torch::Tensor saved = average.clone();

    std::unique_ptr<replica_type> adopt(const stint::job<stint::host>& job) override {
      auto replica = loop::adopt(job);
      stint::libtorch::add(replica->state(), "average", saved);
      return replica;
    }

    void before_loop() override { average = saved.clone(); }

    void update() override {
      averaging::update();
      saved.copy_(average);
    }
  };
  CHECK(ends_with_plain_weights<copied>());
}

TEST_CASE("a loop may keep a table, work space, a copy of the present weights, and totals") {
  struct reusing : loop {
    torch::Tensor table;
    torch::Tensor rounded;
    torch::Tensor space = torch::zeros({3}, torch::kDouble);
    torch::Tensor total = torch::zeros({}, torch::kDouble);

    void before_loop() override { after_commit(); }
    void after_commit() override { rounded = model.body->bias.detach().round(); }

    torch::Tensor features(const torch::Tensor& x) override {
      auto result = loop::features(x) + torch::ones_like(space);
      torch::sin_out(space, model.branch->bias.detach());
      total += result.detach().sum();
      if (!table.defined()) table = torch::arange(3).type_as(result);
      return result + table + space + rounded;
    }
  };
  CHECK(ends_with_plain_weights<reusing>());
}

TEST_CASE("a fault during an evaluation leaves the modules in their training modes") {
  struct evaluating : loop {
    std::vector<bool> modes;

    evaluating() { model.branch->eval(); }
    void before_loop() override {
      modes = {model.body->is_training(), model.branch->is_training()};
    }

    void after_commit() override {
      if (step != 4) return;
      model.eval();
      throw stint::regroup{"the planted fault"};
    }
  };
  const test::scratch_dir dir;
  CHECK(launch<evaluating>(dir, 1, 6)[0]->modes == std::vector{true, false});
}

}  // namespace test::libtorch
