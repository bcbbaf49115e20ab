// A job whose update communicates between its writes, as Muon's does: each layer's momentum is
// orthogonalised by one rank, and the results are exchanged. After each restore and at the end, the
// state must have the bits that one process computes alone.
//
//   STEPS              the length of the run
//   NAMED              name what the update overwrites, and change the weights in `then`
//   STOP_AT, POINT     the last rank of generation 1 stops at this point of this step's update
//   STOP               how: it is killed (the default), or `throws`
//   SKIP_AT            the last rank asks to skip this step
//   SLIP               `plain` passes the update as a plain one, and `mixed` does so on the last
//                      rank; `omits` and `omits_gathered` leave a tensor out of the names
//   OWN_LOOP           let `regroup` unwind through the generation
#include <array>
#include <cmath>
#include <csignal>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "common/backend.hpp"

namespace {

constexpr std::size_t width = 16;
constexpr std::size_t layer_size = width * width;
constexpr std::size_t layers = 6;
using layer = std::array<float, layer_size>;

/// `a` times `b`, or times its transpose.
layer product(const layer& a, const layer& b, bool transposes) {
  layer result{};
  for (std::size_t at = 0; at < layer_size; ++at) {
    const auto column = at % width;
    for (std::size_t k = 0; k < width; ++k)
      result[at] += a[at - column + k] * b[transposes ? column * width + k : k * width + column];
  }
  return result;
}

/// Newton-Schulz iterations on the layers of one owner. The others are zero.
[[gnu::noinline]] void orthogonalise(std::span<const float> momentum, stint::position owner,
                                     std::span<float> into) {
  std::ranges::fill(into, 0);
  const auto [first, end] = owner.share_of(layers);
  for (auto at = std::size_t(first) * layer_size; at < std::size_t(end) * layer_size;
       at += layer_size) {
    layer x{};
    std::ranges::copy(momentum.subspan(at, layer_size), x.begin());
    const float norm = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 1e-6F));
    for (auto& each : x) each /= norm;
    for (int round = 0; round < 3; ++round) {
      const auto cubed = product(product(x, x, true), x, false);
      for (std::size_t i = 0; i < layer_size; ++i) x[i] = 1.5F * x[i] - 0.5F * cubed[i];
    }
    std::ranges::copy(x, into.subspan(at).begin());
  }
}

void add_gradient(std::span<float> momentum, std::span<const float> weights, std::int64_t step) {
  for (std::size_t i = 0; i < momentum.size(); ++i)
    momentum[i] = 0.5F * momentum[i] + weights[i] - float((i * i + std::size_t(step)) % 7);
}

void descend(std::span<float> weights, std::span<const float> direction) {
  for (std::size_t i = 0; i < weights.size(); ++i) weights[i] -= 0.125F * direction[i];
}

class muon_job {
 public:
  explicit muon_job(const device_type& device) : device_{device} {
    for (auto* each : {&weights_, &momentum_, &direction_})
      each->write(stream_, [](auto values) { std::ranges::fill(values, 0); });
    stream_.synchronize();
    state_.add("weights", weights_.view());
    state_.add("muon.momentum", momentum_.view());
    state_.add("muon.direction", direction_.view());
    state_.add_small("updates", updates_);
  }

  void train(stint::generation<backend>& gen) {
    gen.restore(state_);
    check(gen.step());
    const bool is_last = gen.mesh().rank() == gen.mesh().size() - 1;
    const auto slip = script_.text("SLIP");
    while (gen.steps_remain(setting("STEPS"))) {
      stint::communicating muon{[&] { update(gen, is_last); }};
      if (setting("NAMED") != 0) {
        muon.overwrites = {"muon.*"};
        muon.then = [&] { step_weights(); };
      }
      if (slip == "omits") muon.overwrites = {"muon.direction", "weights"};
      if (slip == "omits_gathered") muon.overwrites = {"muon.momentum", "weights"};
      const stint::step_report report{.skip = is_last && setting("SKIP_AT") == gen.step() + 1};
      if (slip == "plain" || (slip == "mixed" && is_last)) {
        gen.commit(stream_, muon.update, report);
      } else {
        gen.commit(stream_, muon, report);
      }
    }
    check(gen.step());
  }

  int setting(const std::string& name) const { return script_.number<int>(name).value_or(0); }

 private:
  void update(stint::generation<backend>& gen, bool is_last) {
    const auto reach = [&](int point) {
      if (is_last && gen.number() == 1 && setting("STOP_AT") == gen.step() + 1 &&
          setting("POINT") == point)
        stop();
    };
    auto& world = gen.world();
    reach(0);
    ++updates_;
    const auto weights = weights_.read(stream_);
    momentum_.edit(stream_, [&](auto momentum) { add_gradient(momentum, weights, gen.step()); });
    reach(1);
    const auto momentum = momentum_.read(stream_);
    direction_.write(stream_, [&](auto direction) {
      orthogonalise(momentum, {world.rank(), world.size()}, direction);
    });
    world.all_reduce(direction_.view(), stream_);
    reach(2);
    if (setting("NAMED") == 0) step_weights();
    reach(3);
    world.broadcast(direction_.view(), 0, stream_);
    reach(4);
  }

  void step_weights() {
    const auto direction = direction_.read(stream_);
    weights_.edit(stream_, [&](auto weights) { descend(weights, direction); });
  }

  /// The pause lets the others get as far as they can.
  void stop() {
    stream_.synchronize();
    std::this_thread::sleep_for(stint::seconds{0.1});
    if (script_.text("STOP") == "throws") throw stint::error{"the planted crash"};
    std::raise(SIGKILL);
  }

  void check(std::int64_t steps) {
    std::vector<float> weights(layers * layer_size);
    auto momentum = weights;
    auto direction = weights;
    std::int64_t updates = 0;
    for (std::int64_t step = 0; step < steps; ++step) {
      if (step + 1 == setting("SKIP_AT")) continue;
      add_gradient(momentum, weights, step);
      orthogonalise(momentum, {}, direction);
      descend(weights, direction);
      ++updates;
    }
    if (updates == updates_ && std::ranges::equal(weights, weights_.read(stream_)) &&
        std::ranges::equal(momentum, momentum_.read(stream_)) &&
        std::ranges::equal(direction, direction_.read(stream_)))
      return;
    throw stint::config_error{"the state is wrong at step " + std::to_string(steps)};
  }

  stint::environment script_ = stint::environment::of_process();
  device_type device_;
  stream_type stream_{device_};
  device_array<float> weights_{device_, layers* layer_size};
  device_array<float> momentum_{device_, layers* layer_size};
  device_array<float> direction_{device_, layers* layer_size};
  std::int64_t updates_ = 0;
  stint::state state_;
};

}  // namespace

int main() {
  return stint::guarded_main([] {
    auto options = stint::options::from_environment();
    options.checkpoint_every = 0;
    muon_job trainer{device_type::for_local_rank(options.local_rank)};
    stint::job<backend> job{options};
    if (trainer.setting("OWN_LOOP") == 0) return job.run([&](auto& gen) { trainer.train(gen); });
    while (true) try {
        auto gen = job.join();
        if (!gen) return;
        trainer.train(*gen);
        gen->finish();
      } catch (const stint::regroup&) {  // NOLINT(bugprone-empty-catch): on to the next one.
      }
  });
}
