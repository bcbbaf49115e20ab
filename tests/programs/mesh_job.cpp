// A job of two stages with experts, on meshes that share the pipeline's axis. Each step checks the
// members of several groups, and passes a value down the pipeline and back.
//
//   STEPS    the length of the run
//   SLIP     the last rank asks for a group over `other_axes`, of `other_ranks`, or for an `extra`
//            one; or the overlay `mixes_stages`, or has a `wrong_alias`
//   SETTING  give this group settings
#include <algorithm>
#include <array>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include <stint/stint.hpp>

namespace {

using generation = stint::generation<stint::host>;
using hooks = stint::detail::call_hooks;

class mesh_job {
 public:
  void train(generation& gen) {
    shard_for(gen.mesh());
    gen.restore(state_, [&] { std::iota(experts_.begin(), experts_.end(), share_.begin); });
    for (auto at = share_.begin; const auto each : experts_) {
      if (each != at++ + gen.step()) throw stint::config_error{"the experts are wrong"};
    }
    while (gen.steps_remain(script.number<int>("STEPS").value())) {
      check_groups(gen);
      run_pipeline(gen.group("pipeline"));
      gen.commit(stream_, [&] {
        for (auto& each : experts_) ++each;
      });
    }
  }

  stint::environment script = stint::environment::of_process();

 private:
  void shard_for(const stint::mesh& ranks) {
    constexpr std::int64_t total = 50;
    const auto name = "stage" + std::to_string(ranks.along("pipeline").index);
    const auto share = ranks.across_others({"pipeline"}).share_of(total);
    if (name == name_ && share.begin == share_.begin && share.end == share_.end) return;
    state_.remove(std::exchange(name_, name));
    share_ = share;
    experts_.assign(static_cast<std::size_t>(share.end - share.begin), -1);
    state_.add(name, experts_, {{total}, share, {"pipeline", "expert", "expert_data"}});
  }

  void check_groups(generation& gen) {
    const auto& ranks = gen.mesh();
    const auto slips = [&](const char* slip) {
      return ranks.rank() == ranks.size() - 1 && script.text("SLIP") == slip;
    };
    const auto alike_on = [&](const std::vector<std::string>& axes) {
      std::vector<int> members;
      for (int other = 0; other < ranks.size(); ++other) {
        if (ranks.shares_coordinates(other, axes)) members.push_back(other);
      }
      return members;
    };
    if (slips("other_axes")) gen.group({"pipeline", "context"});
    check(gen, gen.group({"context", "data"}), alike_on({"pipeline"}));
    check(gen, gen.group({"pipeline", "expert"}), alike_on({"expert_data"}));
    if (&gen.group({"data", "context"}) != &gen.group({"context", "data"}) ||
        &gen.group({"pipeline", "data", "context"}) != &gen.world()) {
      throw stint::config_error{"a group has been made twice"};
    }

    auto backwards = alike_on({"data", "context"});
    if (!slips("other_ranks")) std::ranges::reverse(backwards);
    check(gen, gen.group("backwards", backwards), backwards);
    const std::vector ends{0, ranks.size() - 1};
    const bool is_end = std::ranges::count(ends, ranks.rank()) > 0;
    check(gen, gen.group("ends", ends), is_end ? ends : std::vector{ranks.rank()});
    if (slips("extra") && gen.step() == 1) gen.group({"pipeline", "context"});
  }

  void check(generation& gen, stint::host& group, const std::vector<int>& expected) {
    rank_[0] = gen.mesh().rank();
    members_.resize(static_cast<std::size_t>(group.size()));
    group.all_gather(rank_, members_, stream_);
    group.wait();
    if (members_ != expected) throw stint::config_error{"a group has the wrong members"};
  }

  /// One micro-batch, so each stage is idle for half of the pass.
  void run_pipeline(stint::host& stages) {
    const int other = 1 - stages.rank();
    hooks::mark(stages, stream_, stint::detail::time_mark::pass_begins);
    if (stages.rank() == 1) stages.receive(activation_, other, stream_);
    stream_.enqueue([] { std::this_thread::sleep_for(stint::seconds{0.01}); });
    stages.send(activation_, other, stream_);
    if (stages.rank() == 0) stages.receive(activation_, other, stream_);
    hooks::mark(stages, stream_, stint::detail::time_mark::pass_ends);
    stream_.synchronize();
  }

  std::string name_;
  stint::flat_range share_;
  std::vector<std::int64_t> experts_;
  std::array<int, 1> rank_{};
  std::vector<int> members_;
  std::array<float, 1> activation_{};
  stint::state state_;
  stint::cpu::stream stream_;
};

}  // namespace

int main() {
  return stint::guarded_main([] {
    mesh_job trainer;
    auto options = stint::options::from_environment();
    options.axes = {{"pipeline", 2}, {"data"}, {"context", 2}};
    options.overlays = {{{"pipeline", 2}, {"expert_data"}, {"expert", 2}}};
    const auto slip = trainer.script.text("SLIP");
    if (slip == "mixes_stages") options.overlays = {{{"expert_data"}, {"expert", 2}}};
    if (slip == "wrong_alias") options.overlays = {{{"expert_data"}, {"alias", 2}, {"expert", 2}}};
    if (const auto name = trainer.script.text("SETTING")) options.groups[*name].max_ctas = 8;
    stint::job<stint::host>{options}.run([&](generation& gen) { trainer.train(gen); });
  });
}
