#include <future>
#include <random>
#include <stdexcept>
#include <thread>

#include <stint/parallel/expert_dispatch.hpp>

#include "on_group.hpp"

using stint::config_error;
using stint::dtype;
using stint::expert_layout;
using stint::expert_work;
using stint::regroup;
using test::group_rank;
using test::on_group;

namespace {

using dispatcher = stint::expert_dispatch<backend>;
using choices = std::vector<std::int32_t>;
using choices_by_rank = std::vector<choices>;

/// Rank `r` has `tokens[r]` tokens, which choose among the first `chosen` experts.
choices_by_rank draw(const std::vector<int>& tokens, int top_k, int chosen, unsigned seed = 1) {
  std::mt19937 random{seed};
  choices_by_rank all;
  for (const int count : tokens) {
    for (auto& each : all.emplace_back(count * top_k))
      each = static_cast<int>(random() % static_cast<unsigned>(chosen));
  }
  return all;
}

/// A routing, with what each rank has chosen. Each expert doubles its rows, and keeps its inputs.
class layer {
 public:
  layer(group_rank& self, dispatcher& dispatch, const expert_layout& layout, choices_by_rank all)
      : self_{&self}, dispatch_{&dispatch}, layout_{layout}, all_{std::move(all)} {
    routing_ = dispatch.route(self.upload(own()).view(), self.stream);
  }

  /// Gives the address at which the experts' inputs began.
  const std::byte* check(bool is_by_choice) {
    const std::size_t choices_per_row = is_by_choice ? 1 : static_cast<std::size_t>(layout_.top_k);
    std::vector<float> inputs;
    std::vector<float> right_outputs;
    for (std::size_t i = 0; i < own().size(); ++i) {
      if (i % choices_per_row == 0) append_row(inputs, self_->rank(), i / choices_per_row, 1);
      append_row(right_outputs, self_->rank(), i / choices_per_row, 2);
    }
    const auto in = self_->upload(inputs);
    device_array<float> out{self_->device, right_outputs.size()};
    device_array<float> kept{self_->device, routing_.rows() * layout_.width};

    std::vector<expert_work> calls;
    dispatch_->run(routing_, in.view(), out.view(), self_->stream, [&](const expert_work& work) {
      calls.push_back(work);
      self_->copy(work.in, kept.view().slice(work.first_row * layout_.width, work.in.count()));
      self_->copy(work.in, work.out);
      self_->add(work.in, work.out);
    });
    if (self_->computes_at_once)
      CHECK(std::ranges::equal(right_outputs, std::span{out.data(), out.size()}));
    CHECK((self_->download(out) == right_outputs));
    CHECK((self_->download(kept) == checked_inputs(calls, choices_per_row)));
    return calls.at(0).in.data();
  }

 private:
  const choices& own() const { return all_[static_cast<std::size_t>(self_->rank())]; }

  void append_row(std::vector<float>& rows, int rank, std::size_t row, int factor) const {
    for (auto i = row * layout_.width; i < (row + 1) * layout_.width; ++i)
      rows.push_back(static_cast<float>(factor * (static_cast<int>(i) * 8 + rank)));
  }

  /// What the calls should have been given.
  std::vector<float> checked_inputs(const std::vector<expert_work>& calls,
                                    std::size_t choices_per_row) const {
    const int local_experts = layout_.experts / self_->group.size();
    CHECK(std::ssize(calls) == local_experts);
    std::vector<float> rows;
    for (int expert = 0; const auto& work : calls) {
      CHECK(work.expert == expert);
      CHECK(work.first_row * layout_.width == rows.size());
      for (int rank = 0; rank < std::ssize(all_); ++rank) {
        const auto& theirs = all_[static_cast<std::size_t>(rank)];
        for (std::size_t i = 0; i < theirs.size(); ++i) {
          if (theirs[i] == self_->rank() * local_experts + expert)
            append_row(rows, rank, i / choices_per_row, 1);
        }
      }
      CHECK((work.first_row + work.rows) * layout_.width == rows.size());
      ++expert;
    }
    return rows;
  }

  group_rank* self_;
  dispatcher* dispatch_;
  expert_layout layout_;
  choices_by_rank all_;
  stint::expert_routing routing_;
};

void nothing(const expert_work& /*work*/) {}

}  // namespace

TEST_SUITE_BEGIN("experts");

TEST_CASE("rows reach their experts in order and come back, however skewed the choices are") {
  for (const auto& tokens : {std::vector{9}, {20, 31}, {17, 0, 40}, {0, 0}}) {
    const auto ranks = static_cast<int>(tokens.size());
    on_group(ranks, [&](group_rank& self) {
      for (const auto& layout : {expert_layout{3 * ranks, 2, 4}, expert_layout{ranks, 1, 3}}) {
        for (const bool at_once : test::ways_to_compute()) {
          self.computes_at_once = at_once;
          dispatcher dispatch{self.group, layout};
          // All the routings are alive together, and later ones need more memory.
          std::vector<layer> layers;
          for (const int chosen : {layout.experts, (layout.experts + 1) / 2, 1}) {
            layers.emplace_back(self, dispatch, layout, draw(tokens, layout.top_k, chosen));
            layers.back().check(/*is_by_choice=*/false);
          }
          for (auto& each : layers) each.check(/*is_by_choice=*/true);
        }
      }
    });
  }
}

TEST_CASE("large rows that cross each other do not deadlock, and steady steps keep their memory") {
  on_group(2, [](group_rank& self) {
    const expert_layout layout{4, 2, 1024};
    dispatcher dispatch{self.group, layout};
    const auto step = [&](unsigned seed) {
      return layer{self, dispatch, layout, draw({600, 600}, 2, 4, seed)}.check(false);
    };
    const void* first = step(1);
    CHECK(first == static_cast<const void*>(step(2)));
  });
}

TEST_CASE("rows that stay on their rank need no peer") {
  on_group(2, [](group_rank& self) {
    const expert_layout layout{4, 1, 8};
    dispatcher dispatch{self.group, layout};
    layer local{self, dispatch, layout, {{1, 0, 1}, {2, 2, 3}}};
    if (self.rank() == 1) self.meet();
    local.check(false);
    if (self.rank() == 0) self.meet();
  });
}

TEST_CASE("a choice that is no expert makes all ranks regroup, and names the rank") {
  on_group(2, [](group_rank& self) {
    const expert_layout layout{4, 1, 8};
    dispatcher dispatch{self.group, layout};
    for (const int wrong : {-1, 4}) {
      const auto words = "rank 1 of the experts' group chose expert " + std::to_string(wrong);
      CHECK_FAILS(regroup, words.c_str(), layer{self, dispatch, layout, {{0}, {3, wrong}}});
    }
  });
}

TEST_CASE("bad layouts and arguments are refused, and the group goes on") {
  on_group(2, [](group_rank& self) {
    CHECK_FAILS(config_error, "3 experts do not divide", dispatcher{self.group, {3, 1, 8}});
    CHECK_FAILS(config_error, "at least 1", dispatcher{self.group, {2, 0, 8}});
    CHECK_FAILS(config_error, "its rank 1 has 2 experts, a top_k of 2",
                dispatcher{self.group, {2, 1 + self.rank(), 8}});
    const expert_layout layout{2, 2, 1};
    dispatcher dispatch{self.group, layout};
    dispatcher other{self.group, layout};
    const auto chosen = self.upload(choices{0, 1, 1, 0});
    const auto rows = self.upload(std::vector<float>(4));
    const auto all = rows.view();
    CHECK_FAILS(config_error, "not 3 I32", dispatch.route(chosen.view().slice(0, 3), self.stream));
    CHECK_FAILS(config_error, "not 4 F32", dispatch.route(all, self.stream));
    const auto routing = dispatch.route(chosen.view(), self.stream);
    CHECK_FAILS(config_error, "not from this", dispatch.run({}, all, all, self.stream, nothing));
    CHECK_FAILS(config_error, "not from this", other.run(routing, all, all, self.stream, nothing));
    CHECK_FAILS(config_error, "`in` has 3 F32",
                dispatch.run(routing, all.slice(0, 3), all, self.stream, nothing));
    CHECK_FAILS(config_error, "`out` has 2 F32",
                dispatch.run(routing, all, all.slice(0, 2), self.stream, nothing));
    layer{self, dispatch, layout, draw({5, 5}, 2, 2)}.check(false);
  });
}

TEST_CASE("an exception of an expert's leaves nothing running, though the peer never came") {
  on_group(2, [](group_rank& self) {
    stint::expert_routing outlives;
    const auto step = [&] {
      dispatcher dispatch{self.group, {4, 1, 8}};
      // Only the second expert waits for a row, so the first is called without the peer.
      outlives = dispatch.route(self.upload(choices{1}).view(), self.stream);
      self.meet();
      if (self.rank() == 1) return;
      const stint::buffer<float> rows{self.device, 8};
      dispatch.run(outlives, rows, rows, self.stream, [&](const expert_work&) {
        CHECK(self.group.is_busy());
        throw std::logic_error{"the user's"};
      });
    };
    CHECK(test::message_of<std::logic_error>(step) ==
          (self.rank() == 0 ? "the user's" : "nothing was thrown"));
    if (self.rank() == 0) CHECK_THROWS_AS(self.group.wait(self.stream), regroup);
    CHECK(outlives.rows() == (self.rank() == 0 ? 2 : 0));
  });
}

TEST_CASE("counts from a peer that has gone are never trusted") {
  const test::variables for_doubles{{"DOUBLES_PEER_LOSS", "garbage"}};
  on_group(2, for_doubles, [](group_rank& self) {
    const expert_layout layout{2, 1, 8};
    dispatcher dispatch{self.group, layout};
    const auto route = [&] { layer{self, dispatch, layout, {{0, 1}, {1, 0}}}; };
    route();
    self.meet();
    if (self.rank() == 1) return self.group.abort();
#ifdef ON_NCCL
    // A real NCCL may stay silent, until the job's abort comes.
    std::promise<void> has_thrown;
    const std::jthread job{[&] {
      has_thrown.get_future().wait_for(stint::seconds{5});
      self.group.abort();
    }};
    const stint::detail::scope_exit tell{[&] { has_thrown.set_value(); }};
#endif
    CHECK_THROWS_AS(route(), regroup);
  });
}

#ifndef ON_NCCL
TEST_CASE("the next expert's rows travel while an expert computes") {
  on_group(2, [](group_rank& self) {
    dispatcher dispatch{self.group, {4, 1, 1}};
    const choices one_for_each{0, 1, 2, 3};
    std::vector<float> rows{10, 11, 12, 13};
    const auto routing = dispatch.route(one_for_each, self.stream);
    dispatch.run(routing, rows, rows, self.stream, [&](const expert_work& work) {
      if (work.expert > 0) return;
      self.group.wait();
      const auto* inputs = reinterpret_cast<const float*>(work.in.data());
      CHECK(std::count(inputs + 2, inputs + 4, static_cast<float>(11 + 2 * self.rank())) == 2);
    });
  });
}

TEST_CASE("an exchange of counts that only seems to succeed makes the rank regroup") {
  struct forgetful : stint::host {
    using host::host;
    static forgetful split(int /*color*/, int /*key*/) { return forgetful{stint::bootstrap{}}; }
    void all_to_all(stint::const_view in, stint::view out, stint::cpu::stream& on) {
      if (std::exchange(works, false)) host::all_to_all(in, out, on);
    }
    bool works = true;
  };
  forgetful group{stint::bootstrap{}};
  stint::cpu::stream stream;
  stint::expert_dispatch dispatch{group, {2, 1, 1}};
  const choices chosen{0, 1, 1};
  CHECK(dispatch.route(chosen, stream).rows() == 3);
  CHECK_FAILS(regroup, "garbage", dispatch.route(chosen, stream));
}

TEST_CASE("a router that always chooses wrongly ends its job, with the choice as the cause") {
  const test::scratch_dir dir;
  stint::options setup;
  setup.run_dir = dir.path();
  stint::job<stint::host> job{setup};
  stint::state state;
  stint::cpu::stream stream;
  const choices wrong{7};
  CHECK_FAILS(stint::no_progress, "chose expert 7", job.run([&](auto& gen) {
    gen.restore(state);
    dispatcher{gen.world(), {2, 1, 1}}.route(wrong, stream);
  }));
}
#endif

TEST_SUITE_END();
