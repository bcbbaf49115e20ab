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

TEST_CASE("a generator that the replica lacks may be seeded in each step, or kept in the state") {
  struct without_generator : loop {
    std::unique_ptr<replica_type> adopt(const stint::job<stint::host>& job) override {
      return std::make_unique<replica_type>(job, model, optimizer, second, scheduler);
    }
  };
  struct seeding : without_generator {
    torch::Tensor draw() override {
      generator.set_current_seed(static_cast<std::uint64_t>(step));
      return loop::draw();
    }
  };
  CHECK(ends_with_plain_weights<seeding>());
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
