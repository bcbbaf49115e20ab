// The GPU's kernels, against the same arithmetic on the CPU.
#include <linux/mempolicy.h>
#include <sys/syscall.h>

#include <random>

#include "digest.hpp"
#include "gpt/cuda_engine.hpp"
#include "unit/gpt_support.hpp"

TEST_SUITE_BEGIN("kernels");

TEST_CASE("a digest on the GPU is that on the CPU") {
  const auto gpu = stint::cuda::for_local_rank(1);
  stint::cuda::stream stream{gpu};
  constexpr auto count = std::size_t{3} * 7 * 1001;
  std::vector<std::uint8_t> bytes(8 * count);
  std::ranges::generate(bytes, [random = std::mt19937{1}]() mutable { return random() % 256; });
  mirrored<stint::cuda, std::uint8_t> copy{gpu, bytes.size()};
  copy.write(stream, [&](auto to) { std::ranges::copy(bytes, to.begin()); });
  double rate = 0.5;
  const auto state_in = [&](void* memory) {
    stint::state whole;
    for (const auto type :
         {stint::dtype::u8, stint::dtype::bf16, stint::dtype::f32, stint::dtype::i64}) {
      const stint::view all{memory, count, type};
      const std::string name{stint::name_of(type)};
      whole.add(name, all);
      whole.add(name + " box", all,
                {{5, 9, 2000}, stint::box{{1, 2, 3}, {3, 7, 1001}}, {"tensor"}});
      whole.add(name + " empty", all.slice(0, 0));
    }
    whole.add_small("rate", rate);
    return whole;
  };
  stint::cpu::stream on_cpu;
  stint::digester reference{stint::cpu{}};
  reference.start(state_in(bytes.data()), on_cpu);
  CHECK(digest_on_gpu(state_in(copy.data()), gpu, stream) == reference.result());
}

TEST_CASE("staging memory is bound to a NUMA node that has processors") {
  const auto memory = stint::cuda::for_local_rank(0).allocate_host(1);
  const auto nodes = stint::detail::read_node_list("/sys/devices/system/node/has_cpu");
  int policy = -1;
  int node = -1;
  if (nodes.empty() ||
      ::syscall(SYS_get_mempolicy, &policy, 0, 0, memory.get(), MPOL_F_ADDR) != 0) {
    MESSAGE("this kernel or container has no NUMA policies");
    return;
  }
  ::syscall(SYS_get_mempolicy, &node, 0, 0, memory.get(), MPOL_F_ADDR | MPOL_F_NODE);
  CHECK(policy == MPOL_BIND);
  CHECK(std::ranges::count(nodes, node) == 1);
}

TEST_CASE("the loss, every gradient and the update in BF16 are close to the CPU's in fp32") {
  // Rows that are longer than a warp and no multiple of one, and enough of them to be sliced.
  gpt::architecture shape{.layers = 2, .heads = 2, .width = 40, .context = 35};
  SUBCASE("dense") {}
  SUBCASE("with two experts, so that rounding changes no choice") { shape.experts = 2; }
  const auto text = test::random_text(shape, 2);
  test::shaken_gpt<gpt::cpu_engine> exact{shape, 0.1F};
  test::shaken_gpt<gpt::cuda_engine> narrow{shape, 0.1F};
  const auto loss = exact.differentiate(text);
  CHECK(narrow.differentiate(text) == doctest::Approx(loss).epsilon(2e-3));
  const auto gradients = narrow.gradients();
  for (const auto& named : exact.gradients()) {
    CAPTURE(named.first);
    CHECK(test::relative_error(gradients.at(named.first), named.second) < 0.03);
  }

  CHECK(narrow.norm == doctest::Approx(exact.norm).epsilon(0.01));
  exact.step();
  narrow.step();
  const auto drop = loss - exact.loss(text);
  CHECK(drop > 0.02 * loss);
  CHECK(loss - narrow.loss(text) == doctest::Approx(drop).epsilon(0.1));
}

TEST_CASE("exact sums on the GPU are close to the CPU's, and the same in any order") {
  constexpr gpt::architecture shape{.layers = 1, .heads = 2, .width = 8, .context = 5};
  const auto text = test::random_text(shape, 3);
  test::shaken_gpt<gpt::cpu_engine> cpu{shape, 0.1F, {.exact = true}};
  test::shaken_gpt<gpt::cuda_engine> gpu{shape, 0.1F, {.exact = true}};
  const double loss = gpu.differentiate(text);
  const auto gradients = gpu.gradients();
  CHECK(loss == doctest::Approx(cpu.differentiate(text)).epsilon(2e-3));
  for (const auto& [name, expected] : cpu.gradients())
    CHECK(test::relative_error(gradients.at(name), expected) < 0.03);
  CHECK(gpu.differentiate(test::reversed(text)) == loss);
  CHECK(gpu.gradients() == gradients);
}

TEST_SUITE_END();
