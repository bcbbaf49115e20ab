// Random generators through faults and restarts.
#include "loop.hpp"

namespace test::libtorch {
namespace {

/// Records the first number of each step's batch.
template <class Base>
struct recording : Base {
  std::map<std::int64_t, double> drawn;

  torch::Tensor draw() override {
    auto batch = Base::draw();
    drawn[this->step] = batch[0][0].template item<double>();
    return batch;
  }
};

/// How many different batches two ranks see in two launches of five steps each.
template <class Loop>
std::size_t count_batches() {
  const test::scratch_dir dir;
  std::set<double> all;
  for (const int steps : {5, 10}) {
    for (const auto& each : launch<recording<Loop>>(dir, 2, steps)) {
      for (const auto& [step, number] : each->drawn) all.insert(number);
    }
  }
  return all.size();
}

struct without_generator : loop {
  std::unique_ptr<replica_type> adopt(const stint::job<stint::host>& job) override {
    return std::make_unique<replica_type>(job, model, optimizer, second, scheduler);
  }
};

/// Its batches depend on the step alone.
struct without_random_batches : without_generator {
  torch::Tensor draw() override {
    return torch::randn({7, 3}, at::detail::createCPUGenerator(static_cast<std::uint64_t>(step)),
                        torch::kDouble);
  }
};

}  // namespace

TEST_CASE("the default generator goes on where it was, with what the update has drawn") {
  struct noisy : loop {
    torch::Tensor draw() override { return torch::randn({7, 3}, torch::kDouble); }

    void update() override {
      model.head->weight.grad().add_(torch::randn_like(model.head->weight));
      loop::update();
    }
  };
  CHECK(ends_with_plain_weights<noisy>(1, 1));
}

TEST_CASE("ranks with one seed draw the same batch, whatever else each has drawn") {
  struct uneven : loop {
    void compute() override {
      model.zero_grad();
      const auto loss = backward();
      torch::rand({1 + share.index}, generator);
      sum(loss);
    }
  };
  CHECK(ends_with_plain_weights<uneven>());
}

TEST_CASE("ranks with their own seeds never draw a batch twice") {
  static std::uint64_t processes = 0;
  struct own_seeds : loop {
    own_seeds() { generator.set_current_seed(processes++ % 2); }
  };
  CHECK(count_batches<own_seeds>() == 2 * 10);
}

TEST_CASE("a loop that seeds in each generation repeats only one batch after each restore") {
  struct reseeding : loop {
    void before_loop() override { generator.set_current_seed(3); }
  };
  CHECK(count_batches<reseeding>() == 10 - 2);
  struct reseeding_by_rank : loop {
    void before_loop() override { generator.set_current_seed(static_cast<unsigned>(share.index)); }
  };
  CHECK(count_batches<reseeding_by_rank>() == 2 * (10 - 2));
}

TEST_CASE("a generator that the replica lacks is refused once the loop trains on its sequence") {
  const auto* const refusal = "a generator that the replica lacks";
  CHECK_FAILS(stint::config_error, refusal, launch_anew<without_generator>(2));
  CHECK_FAILS(stint::config_error, refusal, launch_pair<without_generator>(2));
  struct noisy : without_random_batches {
    void update() override {
      model.head->bias.grad().add_(torch::randn({1}, generator, torch::kDouble));
      loop::update();
    }
  };
  CHECK_FAILS(stint::config_error, refusal, launch_anew<noisy>(2));
  struct reading : without_random_batches {
    torch::Tensor draw() override {
      return without_random_batches::draw() + torch::randint(9, {1}, generator).item<int>();
    }
  };
  CHECK_FAILS(stint::config_error, refusal, launch_anew<reading>(2));
}

TEST_CASE("a generator that the replica lacks may serve an evaluation, or be made in each step") {
  struct evaluating : without_random_batches {
    void after_commit() override {
      features(torch::randn({2, 3}, generator, torch::kDouble)).sum().item<double>();
    }
  };
  CHECK(ends_with_plain_weights<evaluating>());
}

TEST_CASE("a generator that the replica lacks may be seeded in each step, or kept in the state") {
  struct seeding : without_generator {
    torch::Tensor draw() override {
      generator.set_current_seed(static_cast<std::uint64_t>(step));
      return loop::draw();
    }
  };
  CHECK(ends_with_plain_weights<seeding>());
  struct seeding_ahead : without_generator {
    void before_loop() override { generator.set_current_seed(static_cast<std::uint64_t>(step)); }

    void update() override {
      loop::update();
      generator.set_current_seed(static_cast<std::uint64_t>(step + 1));
    }
  };
  CHECK(ends_with_plain_weights<seeding_ahead>());
  struct keeping : without_generator {
    torch::Tensor position = generator.get_state();

    std::unique_ptr<replica_type> adopt(const stint::job<stint::host>& job) override {
      auto replica = without_generator::adopt(job);
      stint::libtorch::add(replica->state(), "position", position);
      return replica;
    }

    void before_loop() override { generator.set_state(position); }

    void update() override {
      loop::update();
      position.copy_(generator.get_state());
    }
  };
  CHECK(ends_with_plain_weights<keeping>());
}

}  // namespace test::libtorch
