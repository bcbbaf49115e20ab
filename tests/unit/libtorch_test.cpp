// The LibTorch adapter, in jobs whose ranks are threads.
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

stint::options options_for(const test::scratch_dir& dir, int ranks = 1) {
  stint::options setup;
  setup.run_dir = dir.path();
  setup.ranks = setup.min_ranks = ranks;
  setup.bind = setup.tune_nccl = false;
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

struct network : nn::Module {
  nn::Linear body = register_module("body", nn::Linear{3, 3});
  nn::Linear branch = register_module("branch", nn::Linear{3, 3});
  nn::Linear head = register_module("head", nn::Linear{3, 1});
  torch::Tensor seen = register_buffer("seen", torch::zeros({}));

  network() { to(torch::kDouble); }
};

/// One process's part in a loop that can run with stint or without. A test overrides what it
/// varies.
struct loop {
  using replica_type = stint::libtorch::replica<stint::host>;

  network model;
  optim::AdamW optimizer{model.body->parameters(), optim::AdamWOptions{0.05}.weight_decay(0.2)};
  optim::SGD second{{model.branch->parameters(), model.head->parameters()},
                    optim::SGDOptions{0.05}.momentum(0.9)};
  optim::StepLR scheduler{optimizer, 4, 0.5};
  /// Threads cannot share the default one.
  at::Generator generator = at::detail::createCPUGenerator(7);
  std::int64_t step = 0;
  stint::position share{0, 1};
  std::function<void(const torch::Tensor&)> sum = [](const torch::Tensor& /*loss*/) {};

  virtual ~loop() = default;

  virtual std::unique_ptr<replica_type> adopt(const stint::job<stint::host>& job) {
    return std::make_unique<replica_type>(job, model, optimizer, second, scheduler, generator);
  }

  virtual void before_loop() {}
  virtual void after_commit() {}
  virtual torch::Tensor draw() { return torch::randn({7, 3}, generator, torch::kDouble); }
  virtual torch::Tensor features(const torch::Tensor& x) { return model.branch(model.body(x)); }

  virtual torch::Tensor loss_of(const torch::Tensor& output, const torch::Tensor& target) {
    return torch::mse_loss(output, target, at::Reduction::Sum) / 7;
  }

  virtual void compute() {
    model.zero_grad();
    sum(backward());
  }

  virtual void update() {
    optimizer.step();
    second.step();
    scheduler.step();
  }

  torch::Tensor backward() {
    const auto x = draw().tensor_split(share.count)[static_cast<std::size_t>(share.index)];
    auto loss = loss_of(model.head(features(x).tanh()), x.sum(1, true).sin());
    loss.backward();
    return loss;
  }

  void set_rate(double rate) { second.param_groups()[0].options().set_lr(rate); }

  torch::Tensor weights() const {
    return nn::utils::parameters_to_vector(model.parameters()).detach();
  }

  void run_plainly(std::int64_t steps) {
    before_loop();
    for (; step < steps; ++step) {
      compute();
      update();
      after_commit();
    }
  }

  /// Step 3 is broken off once, after its sums.
  void run_in_a_job(const stint::options& setup, std::int64_t steps) {
    stint::job<stint::host> job{setup};
    const auto replica = adopt(job);
    job.run([&](auto& gen) {
      replica->restore(gen);
      share = gen.mesh().along("data");
      sum = [&](const torch::Tensor& loss) { replica->sum_gradients(gen, loss); };
      before_loop();
      while (gen.steps_remain(steps)) {
        step = gen.step();
        compute();
        if (step == 3 && gen.number() == 1) throw stint::regroup{"the planted fault"};
        replica->commit(gen, [&] { update(); });
        after_commit();
      }
    });
  }
};

template <class Loop>
std::unique_ptr<Loop> fresh() {
  torch::manual_seed(1);
  return std::make_unique<Loop>();
}

template <class Loop>
std::vector<std::unique_ptr<Loop>> launch(const test::scratch_dir& dir, int ranks,
                                          std::int64_t steps) {
  std::vector<std::unique_ptr<Loop>> all(static_cast<std::size_t>(ranks));
  std::ranges::generate(all, fresh<Loop>);
  test::on_ranks(ranks, [&](int thread) {
    all[static_cast<std::size_t>(thread)]->run_in_a_job(options_for(dir, ranks), steps);
  });
  return all;
}

/// Through a fault, and a restart with another number of ranks.
template <class Loop>
bool ends_with_plain_weights(int first_ranks = 3, int later_ranks = 2) {
  const auto plain = fresh<Loop>();
  plain->run_plainly(11);
  const test::scratch_dir dir;
  launch<Loop>(dir, first_ranks, 6);
  return std::ranges::all_of(launch<Loop>(dir, later_ranks, 11), [&](const auto& each) {
    return each->weights().allclose(plain->weights(), 0, 1e-10);
  });
}

template <class Loop>
void launch_anew() {
  const test::scratch_dir dir;
  launch<Loop>(dir, 1, 6);
}

/// For a refusal. No launcher stops a rank that sees the other one leave first, so it goes on
/// alone.
template <class Loop>
void launch_pair() {
  const test::scratch_dir dir;
  auto setup = options_for(dir, 2);
  setup.min_ranks = 1;
  const std::array all{fresh<Loop>(), fresh<Loop>()};
  test::on_ranks(
      2, [&](int thread) { all.at(static_cast<std::size_t>(thread))->run_in_a_job(setup, 2); });
}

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

/// The branch is used in every fourth step, and then by one sample, which only the first rank has.
struct rarely_branching : loop {
  torch::Tensor features(const torch::Tensor& x) override {
    auto hidden = model.body(x);
    if (step % 4 != 1 || share.index != 0) return hidden;
    return torch::cat({model.branch(hidden.slice(0, 0, 1)), hidden.slice(0, 1)});
  }
};

/// Notes the first number of each step's batch.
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

TEST_CASE("two optimizers, a scheduler and a generator end with the plain loop's weights") {
  CHECK(ends_with_plain_weights<loop>());
}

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

TEST_CASE("coefficients that the update changes, and rates that each step sets, come back") {
  struct scheduled : loop {
    void compute() override {
      set_rate(step < 5 ? 0.05 : 0.01);
      loop::compute();
    }

    void update() override {
      loop::update();
      if (step != 1) return;
      auto& options = dynamic_cast<optim::AdamWOptions&>(optimizer.param_groups()[0].options());
      options.weight_decay(0.5).betas({0.5, 0.9});
    }
  };
  CHECK(ends_with_plain_weights<scheduled>());
}

TEST_CASE("a coefficient that the loop leaves alone can be edited between launches") {
  struct edited : loop {
    optim::SGDOptions& options =
        dynamic_cast<optim::SGDOptions&>(second.param_groups()[0].options()).momentum(0.5);
  };
  const test::scratch_dir dir;
  launch<loop>(dir, 1, 2);
  CHECK(launch<edited>(dir, 1, 4)[0]->options.momentum() == 0.5);
}

TEST_CASE("a scheduler or an optimizer that the replica lacks is refused at the first step") {
  struct without_scheduler : loop {
    std::unique_ptr<replica_type> adopt(const stint::job<stint::host>& job) override {
      return std::make_unique<replica_type>(job, model, optimizer, second);
    }
    void after_commit() override { FAIL("the commit has returned"); }
  };
  CHECK_FAILS(stint::config_error, "a scheduler that the replica lacks",
              launch_anew<without_scheduler>());
  struct without_optimizer : without_scheduler {
    std::unique_ptr<replica_type> adopt(const stint::job<stint::host>& job) override {
      return std::make_unique<replica_type>(job, model, optimizer, scheduler);
    }
  };
  CHECK_FAILS(stint::config_error,
              "changed 'branch.weight', which none of the replica's optimizers",
              launch_anew<without_optimizer>());
  struct unregistered : loop {
    torch::Tensor gain = torch::ones({3}, torch::requires_grad().dtype(torch::kDouble));
    optim::Adam third{parameters{gain}};

    torch::Tensor features(const torch::Tensor& x) override { return gain * model.body(x); }
    void update() override { third.step(); }
  };
  CHECK_FAILS(stint::config_error, "that the model has not registered",
              launch_anew<unregistered>());
}

TEST_CASE("a plateau scheduler is refused when it acts") {
  struct on_plateau : loop {
    optim::ReduceLROnPlateauScheduler plateau{second, optim::ReduceLROnPlateauScheduler::min, 0.1F,
                                              1};
    void update() override {
      loop::update();
      plateau.step(1);
    }
  };
  CHECK_FAILS(stint::config_error, "ReduceLROnPlateauScheduler", launch_anew<on_plateau>());
}

TEST_CASE("learning rates that differ by rank are refused") {
  struct by_rank : loop {
    void before_loop() override { set_rate(0.1 * (1 + share.index)); }
  };
  CHECK_FAILS(stint::config_error, "the ranks' learning rates", launch_pair<by_rank>());
}

TEST_CASE("a loss that is not a share of the global batch's is refused on several ranks") {
  struct averaging : loop {
    torch::Tensor loss_of(const torch::Tensor& output, const torch::Tensor& target) override {
      return torch::mse_loss(output, target);
    }
  };
  CHECK_FAILS(stint::config_error, "divide it by the global batch", launch_pair<averaging>());
  CHECK(ends_with_plain_weights<averaging>(1, 1));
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

TEST_CASE("a checkpoint of release 0.1, which has no generator and no coefficients, is resumed") {
  const auto make = with<optim::SGD>(optim::SGDOptions{0.1}.weight_decay(0.5));
  trainee plain{make};
  const test::scratch_dir dir;
  {
    stint::state state;
    for (const auto& all : {plain.model->named_parameters(), plain.model->named_buffers()}) {
      for (const auto& each : all) {
        if (!each.key().starts_with("3.")) stint::libtorch::add(state, each.key(), each.value());
      }
    }
    double rate = 0.1;
    state.add_small("optimizer.lr.0", rate);
    stint::cpu::stream stream;
    stint::job<stint::host>{options_for(dir)}.run([&](auto& gen) {
      gen.restore(state);
      gen.commit(stream, [] {});
    });
  }
  trainee resumed{make, 2};
  train_in_a_job(resumed, dir, 2);
  plain.backward(1);
  plain.update();
  CHECK(resumed.equals(plain));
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
