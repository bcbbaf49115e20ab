// A job whose state is an NVFP4 and an MXFP8 matrix with their scales. Each byte is its position in
// its tensor plus the number of steps, modulo 101, which is checked after each restore.
//
//   STEPS, TENSOR  the length of the run, and the axis over which the columns are divided
//   FLAT           also divide each rank's columns over the data axis, as ZeRO does
//   PRETRAINED     a folder from which to load the initial values
#include <string>
#include <thread>
#include <vector>

#include <stint/checkpoint/pretrained.hpp>
#include <stint/stint.hpp>

namespace {

constexpr std::int64_t rows = 5;

struct matrix {
  std::string name;
  stint::dtype type;
  std::int64_t columns;
  std::int64_t values_per_byte = 1;
  std::vector<std::int64_t> positions{};
  std::vector<std::uint8_t> bytes{};

  void shard_for(const stint::mesh& ranks, bool is_flat, stint::state& whole) {
    const auto [first, last] = ranks.along("tensor").share_of(columns / values_per_byte);
    const auto holder = is_flat ? ranks.along("data") : stint::position{};
    const auto [begin, end] = holder.share_of(rows * (last - first));
    std::vector<std::int64_t> mine;
    for (auto i = begin; i < end; ++i)
      mine.push_back(i / (last - first) * columns / values_per_byte + first + i % (last - first));
    if (mine == positions) return;
    whole.remove(name);
    positions = mine;
    bytes.assign(mine.size(), 0);
    stint::layout where{
        {rows, columns},
        stint::box{{0, first * values_per_byte}, {rows, (last - first) * values_per_byte}},
        {"tensor"},
        stint::flat_range{begin * values_per_byte, end * values_per_byte}};
    if (is_flat) where.split_over.emplace_back("data");
    whole.add(name, {bytes.data(), bytes.size(), type}, where);
  }

  std::vector<std::uint8_t> bytes_at(std::int64_t step) const {
    std::vector<std::uint8_t> expected(positions.size());
    std::ranges::transform(positions, expected.begin(), [&](std::int64_t each) {
      return static_cast<std::uint8_t>((each + step) % 101);
    });
    return expected;
  }
};

}  // namespace

int main() {
  return stint::guarded_main([] {
    const auto script = stint::environment::of_process();
    auto options = stint::options::from_environment();
    options.axes = {{"data"}, {"tensor", script.number<int>("TENSOR").value_or(1)}};
    std::vector<matrix> matrices{{"nvfp4", stint::dtype::f4_e2m1_x2, 192, 2},
                                 {"nvfp4_scale", stint::dtype::f8_e4m3, 192 / 16},
                                 {"mxfp8", stint::dtype::f8_e4m3, 192},
                                 {"mxfp8_scale", stint::dtype::f8_e8m0, 192 / 32}};
    const auto set = [&](std::int64_t step) {
      for (auto& each : matrices) std::ranges::copy(each.bytes_at(step), each.bytes.begin());
    };
    stint::state state;
    stint::cpu::stream stream;
    stint::job<stint::host>{options}.run([&](auto& gen) {
      for (auto& each : matrices)
        each.shard_for(gen.mesh(), script.text("FLAT").has_value(), state);
      gen.restore(state, [&] {
        const auto folder = script.text("PRETRAINED");
        if (!folder) return set(0);
        stint::load_pretrained(state, stint::directory_store{*folder}, "model.safetensors");
      });
      for (const auto& each : matrices) {
        if (each.bytes != each.bytes_at(gen.step()))
          throw stint::config_error{each.name + " is wrong"};
      }
      while (gen.steps_remain(script.number<int>("STEPS").value())) {
        std::this_thread::sleep_for(stint::seconds{0.005});
        gen.commit(stream, [&] { set(gen.step() + 1); });
      }
    });
  });
}
