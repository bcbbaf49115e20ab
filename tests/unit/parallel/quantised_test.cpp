// The packed and 8-bit floating-point types in a state.
#include <numeric>

#include <stint/checkpoint/detail/save/finite.hpp>
#include <stint/checkpoint/pretrained.hpp>
#include <stint/device/digest.hpp>

#include "support.hpp"

using stint::config_error;
using stint::dtype;

static_assert(static_cast<int>(dtype::boolean) == 14, "stored ids and digests hash these values");

TEST_SUITE_BEGIN("quantised");

TEST_CASE("a cut inside a byte of FP4 is refused, and leaves the state as it was") {
  std::array<std::byte, 6> bytes{};
  stint::state state;
  const auto add = [&](std::size_t count, stint::layout where) {
    where.split_over = {"data"};
    state.add("w", {bytes.data(), count, dtype::f4_e2m1_x2}, where);
  };
  const auto* refusal = "'w' is cut inside a byte";
  CHECK_FAILS(config_error, refusal, add(3, {{2, 3}}));
  CHECK_FAILS(config_error, refusal, add(2, {{2, 6}, stint::box{{0, 1}, {2, 2}}}));
  CHECK_FAILS(config_error, refusal, add(3, {{2, 6}, stint::box{{0, 0}, {2, 3}}}));
  CHECK_FAILS(config_error, refusal, add(2, {{2, 6}, stint::flat_range{3, 7}}));
  CHECK_FAILS(config_error, refusal, add(1, {.shape = {2, 6}, .slice = stint::flat_range{1, 3}}));
  CHECK_FAILS(config_error, "has 6 elements but its view has 12", add(6, {{2, 3}}));
  add(3, {{2, 6}, stint::flat_range{4, 10}});
  CHECK(stint::detail::state_access::of(state).bytes() == 3);
}

TEST_CASE("the digests of an FP4 tensor's shards add up to the whole's, and see either value") {
  std::array<std::uint8_t, 12> bytes{};
  std::iota(bytes.begin(), bytes.end(), std::uint8_t{1});
  const auto digest = [&](std::int64_t first, std::int64_t end) {
    stint::state state;
    state.add("w", {bytes.data() + first / 2, std::size_t(end - first) / 2, dtype::f4_e2m1_x2},
              {{3, 8}, stint::flat_range{first, end}, {"data"}});
    stint::cpu::stream stream;
    stint::digester digests{stint::cpu{}};
    digests.start(state, stream);
    return digests.result();
  };
  const auto whole = digest(0, 24);
  CHECK(digest(0, 10) + digest(10, 24) == whole);
  for (const int bit : {0x01, 0x11}) {
    bytes[5] = static_cast<std::uint8_t>(bytes[5] ^ bit);
    CHECK(digest(0, 24) != whole);
  }
}

TEST_CASE(
    "a file's FP4 tensor must have half as many bytes as values, and even rows to be loaded") {
  const test::scratch_dir dir;
  const auto write = [&](const std::string& shape) {
    const auto header = R"({"w":{"dtype":"F4","shape":)" + shape + R"(,"data_offsets":[0,3]}})";
    std::ofstream{dir.path("w.safetensors")} << static_cast<char>(header.size())
                                             << std::string(7, '\0') << header << "abc";
  };
  std::string bytes(3, ' ');
  stint::state state;
  state.add("w", {bytes.data(), 3, dtype::f4_e2m1_x2}, {{3, 2}});
  const auto load = [&] { stint::load_pretrained(state, dir.store(), "w.safetensors"); };
  write("[3,4]");
  CHECK_FAILS(stint::error, "is F4 [3, 4] but has 3 bytes", load());
  write("[2,3]");
  CHECK_FAILS(config_error, "F4 [2, 3]", load());
  write("[3,2]");
  load();
  CHECK(bytes == "abc");
}

TEST_CASE("exactly the infinities and NaNs of the 8-bit types count as not finite") {
  const auto non_finite_of = [](dtype type) {
    std::vector<int> found;
    for (int bits = 0; bits < 256; ++bits) {
      std::array<std::byte, 11> bytes{};
      bytes.at(static_cast<std::size_t>(bits) % bytes.size()) = static_cast<std::byte>(bits);
      if (stint::detail::has_non_finite(type, bytes)) found.push_back(bits);
    }
    return found;
  };
  CHECK(non_finite_of(dtype::f8_e4m3) == std::vector{0x7f, 0xff});
  CHECK(non_finite_of(dtype::f8_e5m2) ==
        std::vector{0x7c, 0x7d, 0x7e, 0x7f, 0xfc, 0xfd, 0xfe, 0xff});
  CHECK(non_finite_of(dtype::f8_e8m0) == std::vector{0xff});
  CHECK(non_finite_of(dtype::f4_e2m1_x2).empty());
}
