// A job on a data-by-tensor mesh that misbehaves on request. Every element of its matrices is
// 1000 times its position plus the number of updates, which is checked after each restore.
//
//   STEPS, TENSOR, ROWS  the length of the run, the tensor axis and the matrices' height
//   FLAT                 also hold a matrix divided over the data axis, as ZeRO does
//   EXTRA, EXTRA_VALUE   also hold a tensor of this name and initial value, in the host's memory
//   SEED, SEED_PER_RANK  also hold a sampler with this seed, plus that much for each local rank
//   SHOW_CLUSTER         print the cluster graph in each generation
//   SLOWDOWN             makes steps that many times longer
//   SKIP_AT              the last rank asks to skip this step
//   HANG_AT, THROW_AT    the last rank of generation 1 hangs before, or fails in, this update
//   SPIN_AT              it loops for ever instead
//   SPIKE_AT             generation 1 rolls back to its oldest checkpoint after this step
//   ALL_HANG_AT          all ranks of generation 1 hang before this update
//   ALWAYS_THROW_AT      the last rank breaks this step off in every generation
//   THROW_ONCE_AT        it does so in generation 1
//   CRASH_AT             whichever process gets to this step fails
//   CRASH_AT_STOP        generation 1 fails once it has been told to stop
//   PAUSE_AT, DECLARED   the last rank takes 3 s over this step, in a section if DECLARED
//   PAUSE_AFTER, PAUSE   it takes that many seconds between this step and the next
//   ODD_CALL_AT, ODD     here the last rank makes an `extra` call, `omits` one, or changes a `root`
//   EXPERTS              lay a second mesh over the ranks, and divide a third matrix over this axis
//   EVEN                 allow only even numbers of ranks
//   GROW_AT              add a small value to the state in this update
//   DRIFT_AT             the last rank of generation 1 gets a matrix wrong in this update
//   CANNOT_UNWIND        end with status 2 if `regroup` is ever thrown
#include <array>
#include <cstdio>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/backend.hpp"

namespace {

constexpr std::int64_t columns = 6;

[[gnu::noinline]] void spin_for_ever() {
  for (volatile bool goes_on = true; goes_on;) {
  }
}

class matrix {
 public:
  matrix(std::string name, const device_type& device, stream_type& stream)
      : name_{std::move(name)}, device_{device}, stream_{&stream} {}

  void hold(const std::vector<std::int64_t>& positions, const stint::layout& where,
            stint::state& whole) {
    if (positions == positions_) return;
    whole.remove(name_);
    positions_ = positions;
    values_.emplace(device_, positions.size());
    values_->write(*stream_, [](auto values) { std::ranges::fill(values, -1); });
    stream_->synchronize();
    whole.add(name_, values_->view(), where);
  }

  void set(std::int64_t updates) {
    if (!values_) return;
    values_->write(*stream_, [&](auto to) { std::ranges::copy(expected(updates), to.begin()); });
  }

  void check(std::int64_t updates) {
    if (!values_ || std::ranges::equal(values_->read(*stream_), expected(updates))) return;
    throw stint::config_error{name_ + " is wrong"};
  }

 private:
  std::vector<std::int64_t> expected(std::int64_t updates) const {
    auto values = positions_;
    for (auto& each : values) each = each * 1000 + updates;
    return values;
  }

  std::string name_;
  device_type device_;
  stream_type* stream_;
  std::vector<std::int64_t> positions_;
  std::optional<device_array<std::int64_t>> values_;
};

class scripted_job {
 public:
  explicit scripted_job(const device_type& device) : device_{device} {
    state_.add_small("updates", updates_);
    if (const auto name = script_.text("EXTRA")) state_.add(*name, extra_);
    extra_[0] = static_cast<float>(setting("EXTRA_VALUE"));
    if (setting("SEED") != 0) sampler_.add_to(state_);
  }

  int setting(const std::string& name, int otherwise = 0) const {
    return script_.number<int>(name).value_or(otherwise);
  }

  void train(stint::generation<backend>& gen) {
    shard_for(gen.mesh());
    gen.restore(state_, [&] {
      for (auto& each : matrices_) each.set(0);
      stream_.synchronize();
    });
    for (auto& each : matrices_) each.check(updates_);
    if (setting("SHOW_CLUSTER") != 0) show(gen.cluster());
    stint::reducer reducer{gen.world(), {gradients_[0].view(), gradients_[1].view()}};
    const bool is_last = gen.mesh().rank() == gen.mesh().size() - 1;
    while (gen.steps_remain(setting("STEPS"))) {
      const auto cue = [&](const char* name) { return is_last && setting(name) == gen.step() + 1; };
      misbehave(gen, cue);
      check_groups(gen);
      for (auto& each : gradients_) {
        each.write(stream_, [](auto gradient) { std::ranges::fill(gradient, 1); });
      }
      reducer.finish(stream_);
      make_last_calls(gen.world());
      const auto update = [&] {
        require_sum(gen.mesh().size());
        matrices_[0].set(updates_ + 1);
        if (cue("THROW_AT") && gen.number() == 1) throw stint::regroup{"the update broke off"};
        set(updates_ + 1);
        if (gen.number() == 1 && cue("DRIFT_AT")) matrices_[0].set(-1);
        if (setting("GROW_AT") == updates_) state_.add_small("late", late_);
      };
      gen.commit(stream_, update, {.skip = cue("SKIP_AT")});
      after_commit(gen, is_last);
    }
    if (gen.number() == 1 && setting("CRASH_AT_STOP") != 0) throw stint::error{"the planted crash"};
    gen.record("result", {{"updates", updates_}});
  }

 private:
  void require_sum(int ranks) {
    if (gradients_[1].read(stream_).back() != ranks) throw stint::config_error{"a sum is late"};
  }

  void after_commit(stint::generation<backend>& gen, bool is_last) const {
    if (gen.number() > 1) return;
    if (gen.step() == setting("SPIKE_AT")) roll_back(gen);
    if (is_last && gen.step() == setting("PAUSE_AFTER"))
      std::this_thread::sleep_for(std::chrono::seconds{setting("PAUSE")});
  }

  static void roll_back(stint::generation<backend>& gen) try {
    gen.roll_back(gen.step());
  } catch (const stint::config_error&) {
    gen.roll_back(gen.checkpoint_steps().at(0));
  }

  static void show(const stint::topology::cluster& graph) {
    std::string line = "cluster:";
    for (const auto& each : graph.hosts) line += " " + each.name + "@" + each.where.nvlink_domain;
    for (const auto& each : graph.switches) {
      line += " " + each.name + ":" + std::to_string(each.neighbours.size());
    }
    std::puts(line.c_str());
  }

  void misbehave(stint::generation<backend>& gen, const std::function<bool(const char*)>& cue) {
    const auto now = [&](const char* name) { return setting(name) == gen.step() + 1; };
    const bool hangs = gen.number() == 1 && (cue("HANG_AT") || now("ALL_HANG_AT"));
    std::this_thread::sleep_for(stint::seconds{hangs ? 1000 : 0.005 * setting("SLOWDOWN", 1)});
    if (cue("ALWAYS_THROW_AT") || (cue("THROW_ONCE_AT") && gen.number() == 1))
      throw stint::regroup{"the planted fault"};
    if (cue("SPIN_AT") && gen.number() == 1) {
      std::fputs("about to spin\n", stderr);
      spin_for_ever();
    }
    if (now("CRASH_AT")) throw stint::error{"the planted crash"};
    if (cue("PAUSE_AT") && gen.number() == 1) {
      stint::registration section;
      if (setting("DECLARED") != 0) section = gen.section("evaluation", stint::seconds{600});
      std::this_thread::sleep_for(stint::seconds{3.0 * setting("SLOWDOWN", 1)});
    }
    is_odd_ = cue("ODD_CALL_AT");
  }

  /// Broadcasts, since a root can go ahead without its peers.
  void make_last_calls(backend& world) {
    const auto odd = script_.text("ODD");
    if (!odd || (is_odd_ && odd == "omits")) return;
    world.broadcast(others_.view(), is_odd_ && odd == "root" ? world.rank() : 0, stream_);
    if (is_odd_ && odd == "extra") world.barrier(stream_);
  }

  void set(std::int64_t updates) {
    updates_ = updates;
    for (auto& each : matrices_) each.set(updates);
  }

  void shard_for(const stint::mesh& ranks) {
    const std::int64_t rows = setting("ROWS", 5);
    const auto range = ranks.along("data").share_of(rows * columns);
    const auto hold_columns = [&](matrix& target, const std::string& axis) {
      const auto mine = ranks.along(axis).share_of(columns);
      std::vector<std::int64_t> positions;
      for (std::int64_t i = 0; i < rows * columns; ++i) {
        if (i % columns >= mine.begin && i % columns < mine.end) positions.push_back(i);
      }
      const stint::box part{{0, mine.begin}, {rows, mine.end - mine.begin}};
      target.hold(positions, {{rows, columns}, part, {axis}}, state_);
    };
    hold_columns(matrices_[0], "tensor");
    if (setting("EXPERTS") != 0) hold_columns(matrices_[2], "expert");
    if (setting("FLAT") == 0) return;
    std::vector<std::int64_t> in_range(static_cast<std::size_t>(range.end - range.begin));
    std::iota(in_range.begin(), in_range.end(), range.begin);
    matrices_[1].hold(in_range, {{rows, columns}, range, {"data"}}, state_);
  }

  void check_groups(stint::generation<backend>& gen) {
    for (const auto& axis : gen.mesh().axes()) {
      const auto& name = axis.name;
      others_.write(stream_, [&](auto mine) { mine[0] = gen.mesh().across_others({name}).index; });
      gen.group(name).all_reduce(others_.view(), stream_);
      if (setting("CANNOT_UNWIND") != 0) continue;
      gen.group(name).wait();
      if (others_.read(stream_)[0] != axis.size * gen.mesh().across_others({name}).index ||
          gen.group(name).rank() != gen.mesh().along(name).index) {
        throw stint::config_error{"the group " + name + " is wrong"};
      }
    }
  }

  stint::environment script_ = stint::environment::of_process();
  device_type device_;
  stream_type stream_{device_};
  std::array<matrix, 3> matrices_{
      {{"columns", device_, stream_}, {"flat", device_, stream_}, {"experts", device_, stream_}}};
  bool is_odd_ = false;
  std::int64_t late_ = 42;
  std::int64_t updates_ = 0;
  std::array<float, 1> extra_{};
  stint::sampler sampler_{
      100, static_cast<std::uint64_t>(setting("SEED") +
                                      setting("SEED_PER_RANK") * setting("STINT_LOCAL_RANK"))};
  device_array<int> others_{device_, 1};
  /// Not neighbours in memory, so the reducer packs them.
  std::array<device_array<int>, 2> gradients_{{{device_, 200'001}, {device_, 10}}};
  stint::state state_;
};

}  // namespace

int main() {
  return stint::guarded_main([] {
    auto options = stint::options::from_environment();
    scripted_job trainer{device_type::for_local_rank(options.local_rank)};
    options.checkpoint_every = trainer.setting("STINT_CHECKPOINT_EVERY");  // Never by the clock.
    options.axes = {{"data"}, {"tensor", trainer.setting("TENSOR", 1)}};
    if (const int experts = trainer.setting("EXPERTS")) {
      options.overlays = {{{"expert_data"}, {"expert", experts}}};
    }
    if (trainer.setting("EVEN") != 0) options.legal_size = [](int ranks) { return ranks % 2 == 0; };
    stint::job<backend>{options}.run([&](auto& gen) {
      try {
        trainer.train(gen);
      } catch (const stint::regroup& problem) {
        if (trainer.setting("CANNOT_UNWIND") == 0) throw;
        throw stint::config_error{std::string{"it had to unwind: "} + problem.what()};
      }
    });
  });
}
