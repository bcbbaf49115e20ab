#include <future>
#include <map>
#include <set>
#include <stdexcept>

#include <stint/parallel/pipeline.hpp>

#include "on_group.hpp"

using stint::config_error;
using stint::dtype;
using stint::one_forward_one_backward;
using stint::stage_work;
using test::group_rank;
using test::on_group;

namespace {

/// More than a pipe or a socket holds, so that a send ends only beside its receive.
constexpr std::size_t large = std::size_t{1} << 19U;

/// A forward adds one to its input. A backward adds its forward's input to the gradient. Each
/// action also stores its result, for `check`.
class model {
 public:
  model(group_rank& self, const stint::pipeline_schedule& schedule, std::size_t elements)
      : self_{&self},
        stages_{schedule.stages},
        micro_batches_{schedule.micro_batches},
        elements_{elements},
        ones_{self.upload(std::vector<float>(elements, 1))},
        samples_{self.upload(expected(0, 1))},
        pipe{self.group, schedule, elements, dtype::f32} {
    saved_.resize(static_cast<std::size_t>(pipe.slots()));
    for (const int stage : pipe.stages())
      results_.emplace(stage, device_array<float>{self.device, samples_.size()});
  }

  void train(const std::function<void(const stage_work&)>& before_backward = {}) {
    pipe.run(self_->stream, std::bind_front(&model::forward, this), [&](const stage_work& work) {
      if (before_backward) before_backward(work);
      backward(work);
    });
  }

  void evaluate() { pipe.run(self_->stream, std::bind_front(&model::forward, this)); }

  void check(bool has_trained) {
    self_->group.wait(self_->stream);
    for (auto& [stage, results] : results_) {
      CAPTURE(stage);
      const int later = stages_ - stage;
      const auto right =
          has_trained ? expected(later * (stage + stages_ - 1) / 2, later) : expected(stage + 1, 1);
      CHECK((self_->download(results) == right));
    }
  }

 private:
  /// For all micro-batches: `offset` plus `factor` times the sample.
  std::vector<float> expected(int offset, int factor) const {
    std::vector<float> values(static_cast<std::size_t>(micro_batches_) * elements_);
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(offset + factor * static_cast<int>(i % 1009));
    return values;
  }

  stint::view part_of(const device_array<float>& all, const stage_work& work) const {
    return all.view().slice(static_cast<std::size_t>(work.micro_batch) * elements_, elements_);
  }

  void forward(const stage_work& work) {
    CHECK(work.in.count() == (work.stage > 0 ? elements_ : 0));
    CHECK(work.out.count() == (work.stage + 1 < stages_ ? elements_ : 0));
    const auto input = work.stage > 0 ? work.in : part_of(samples_, work);
    saved_.at(static_cast<std::size_t>(work.slot)) = input;
    store_sum(input, ones_.view(), work);
  }

  void backward(const stage_work& work) {
    CHECK(work.in.count() == (work.stage + 1 < stages_ ? elements_ : 0));
    CHECK(work.out.count() == (work.stage > 0 ? elements_ : 0));
    store_sum(saved_.at(static_cast<std::size_t>(work.slot)), work.in, work);
  }

  void store_sum(stint::const_view one, stint::const_view other, const stage_work& work) {
    const auto result = part_of(results_.at(work.stage), work);
    self_->copy(one, result);
    if (other.count() > 0) self_->add(other, result);
    self_->copy(result, work.out);
    addresses.insert({work.in.data(), work.out.data()});
  }

  group_rank* self_;
  int stages_;
  int micro_batches_;
  std::size_t elements_;
  device_array<float> ones_;
  device_array<float> samples_;
  std::map<int, device_array<float>> results_;
  std::vector<stint::const_view> saved_;

 public:
  std::set<const std::byte*> addresses;
  stint::pipeline<backend> pipe;
};

void check_passes(group_rank& self, const stint::pipeline_schedule& schedule,
                  std::size_t elements) {
  for (const bool at_once : test::ways_to_compute()) {
    self.computes_at_once = at_once;
    model own{self, schedule, elements};
    own.evaluate();
    own.train();
    own.check(/*has_trained=*/true);
    const auto first_addresses = own.addresses;
    own.train();
    own.evaluate();
    own.check(/*has_trained=*/false);
    CHECK((own.addresses == first_addresses));
  }
}

/// GPipe's order, with the stages down the ranks and back up.
stint::pipeline_schedule v_shaped(int ranks, int micro_batches) {
  using enum stint::pipeline_action::kind;
  stint::pipeline_schedule made{2 * ranks, micro_batches};
  for (int rank = 0; rank < ranks; ++rank) {
    auto& actions = made.ranks.emplace_back();
    const int other = 2 * ranks - 1 - rank;
    for (const auto& [what, stage] :
         {std::pair{forward, rank}, {forward, other}, {backward, other}, {backward, rank}}) {
      for (int each = 0; each < micro_batches; ++each) actions.push_back({what, stage, each});
    }
  }
  return made;
}

}  // namespace

TEST_SUITE_BEGIN("pipeline");

TEST_CASE("each stage gets the right activations and gradients, in the same buffers each time") {
  for (const int ranks : {1, 2, 3}) {
    on_group(ranks, [&](group_rank& self) {
      for (const int micro_batches : {1, 7}) {
        check_passes(self, one_forward_one_backward(ranks, micro_batches), 100);
        check_passes(self, one_forward_one_backward(ranks, micro_batches, 3), 100);
      }
      check_passes(self, stint::eager_one_forward_one_backward(ranks, 6), 100);
      check_passes(self, v_shaped(ranks, 4), 100);
      check_passes(self, one_forward_one_backward(ranks, 2), 0);
    });
  }
}

TEST_CASE("large activations that cross each other do not deadlock") {
  on_group(2, [](group_rank& self) {
    model own{self, one_forward_one_backward(2, 3, 2), large};
    own.train();
    own.check(/*has_trained=*/true);
  });
}

TEST_CASE("stages may make collectives of their own, even on a GPU that runs one at a time") {
  const test::variables for_doubles{{"DOUBLES_FULL_GPU", "1"}};
  on_group(4, for_doubles, [](group_rank& self) {
    auto stages = self.world.split(self.rank() % 2, 0);
    auto tensor = self.world.split(self.rank() / 2, 0);
    auto number = self.upload(std::vector<float>{1});
    stint::pipeline pipe{stages, one_forward_one_backward(2, 5, 2), large, dtype::f32};
    const auto twice = [&](const stage_work&) { tensor.all_reduce(number.view(), self.stream); };
    pipe.run(self.stream, twice, twice);
    self.world.wait(self.stream);
    CHECK(self.download(number)[0] == 1 << 20);
    self.meet();
  });
}

TEST_CASE("tied weights are lent to another stage, whose gradient is added to the owner's") {
  on_group(4, [](group_rank& self) {
    const auto mine = static_cast<float>(self.rank() + 1);
    const auto filled = [](float value) { return std::vector<float>(large / 8, value); };
    for (const bool at_once : test::ways_to_compute()) {
      self.computes_at_once = at_once;
      auto weights = self.upload(filled(mine));
      auto gradient = self.upload(filled(0));
      stint::pipeline pipe{self.group, one_forward_one_backward(4, 2, 2), 1, dtype::f32};
      const auto accumulate = [&](const stage_work&) { self.add(weights.view(), gradient.view()); };
      // Stages 2 and 6 are both on rank 2. The first stage has no other transfer to wait for.
      pipe.copy_tied(weights.view(), 6, 0, self.stream);
      pipe.copy_tied(weights.view(), 6, 2, self.stream);
      pipe.run(self.stream, accumulate, accumulate);
      pipe.add_tied(gradient.view(), 0, 6, self.stream);
      pipe.add_tied(gradient.view(), 2, 6, self.stream);
      const float used = self.rank() == 0 ? 3 : mine;
      CHECK((self.download(gradient) == filled(8 * used * (self.rank() == 2 ? 2 : 1))));
      CHECK((self.download(weights) == filled(used)));
      CHECK_FAILS(config_error, "no stage 8 in a pipeline of 8",
                  pipe.copy_tied(weights.view(), 0, 8, self.stream));
      if (self.rank() < 2) {
        CHECK_FAILS(config_error, "U8 elements cannot",
                    pipe.add_tied({gradient.data(), 1, dtype::u8}, 0, 1, self.stream));
      }
    }
  });
}

TEST_CASE("all ranks refuse pipelines that differ, or that do not fit the group") {
  on_group(2, [](group_rank& self) {
    const auto make = [&](const stint::pipeline_schedule& schedule, int elements) {
      const stint::pipeline pipe{self.group, schedule, static_cast<std::size_t>(elements),
                                 dtype::bf16};
    };
    const auto usual = one_forward_one_backward(2, 4);
    CHECK_FAILS(config_error, "its rank 1 has 9 BF16 elements", make(usual, 8 + self.rank()));
    CHECK_FAILS(config_error, "must make the same pipeline",
                make(self.rank() == 0 ? usual : stint::eager_one_forward_one_backward(2, 4), 8));
    CHECK_FAILS(config_error, "for 3 ranks", make(one_forward_one_backward(3, 4), 8));
    CHECK_NOTHROW(make(usual, 8));
  });
}

TEST_CASE("an exception in the middle of a pass leaves nothing running") {
  on_group(3, [](group_rank& self) {
    const auto step = [&] {
      model own{self, one_forward_one_backward(3, 6, 2), 1000};
      own.train([&](const stage_work& work) {
        if (self.rank() == 1 && work.micro_batch == 1) throw std::logic_error{"the user's"};
      });
      self.meet();
      self.group.abort();  // As a job does, when it learns of the fault.
      self.group.wait(self.stream);
    };
    if (self.rank() == 1) {
      CHECK_FAILS(std::logic_error, "the user's", step());
      self.meet();
      CHECK_THROWS_AS(self.group.wait(), stint::regroup);
    } else {
      CHECK_THROWS_AS(step(), stint::regroup);
    }
    self.stream.synchronize();
  });
}

TEST_CASE("a regroup destroys a pipeline whose sends no peer has answered") {
  on_group(2, [](group_rank& self) {
    const auto step = [&] {
      stint::pipeline pipe{self.group, one_forward_one_backward(2, 1), 16 * large, dtype::f32};
      if (self.rank() == 1) return;
      pipe.run(self.stream, [](const stage_work&) {});
      CHECK(self.group.is_busy());
      throw stint::regroup{"the generation is over"};
    };
    CHECK(test::message_of<stint::regroup>(step) ==
          (self.rank() == 0 ? "the generation is over" : "nothing was thrown"));
    if (self.rank() == 0) CHECK_THROWS_AS(self.group.wait(self.stream), stint::regroup);
  });
}

TEST_CASE("without an exception, a destructor lets the last sends end") {
  on_group(2, [](group_rank& self) {
    stint::pipeline{self.group, one_forward_one_backward(2, 2), large, dtype::f32}.run(
        self.stream, [](const stage_work&) {});
    CHECK_NOTHROW(self.group.wait(self.stream));
  });
}

#ifndef ON_NCCL
TEST_CASE("a stage receives while it computes, and the owner of tied weights does not wait") {
  std::promise<void> owner_computes;
  std::promise<void> all_is_sent;
  const auto comes = [](std::promise<void>& news) {
    return news.get_future().wait_for(stint::seconds{60}) == std::future_status::ready;
  };
  on_group(2, [&](group_rank& self) {
    std::vector<float> weights(large);
    stint::pipeline pipe{self.group, one_forward_one_backward(2, 2), large, dtype::f32};
    if (self.rank() == 1) CHECK(comes(owner_computes));
    pipe.copy_tied(weights, 0, 1, self.stream);
    pipe.run(self.stream, [&](const stage_work& work) {
      if (work.micro_batch > 0) return;
      if (work.stage == 0) return owner_computes.set_value();
      CHECK(comes(all_is_sent));
    });
    self.group.wait(self.stream);
    if (self.rank() == 0) all_is_sent.set_value();
  });
}
#endif

TEST_SUITE_END();
