#include <sys/stat.h>

#include <numeric>

#include <stint/checkpoint/detail/save/shard_plan.hpp>
#include <stint/checkpoint/detail/save/staging_area.hpp>
#include <stint/core/detail/numa.hpp>

#include "support.hpp"

namespace {

std::uint64_t digest_of(const std::string& name, stint::view data,
                        const stint::layout& where = {}) {
  stint::state whole;
  whole.add(name, data, where);
  stint::cpu::stream stream;
  stint::digester digests{stint::cpu{}};
  digests.start(whole, stream);
  return digests.result();
}

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("a digest changes with any bit, the order, the name and a small value") {
  std::vector<std::uint16_t> values{0, 0, 1, 2};
  std::set digests{digest_of("a", values), digest_of("b", values)};
  for (auto& value : values) {
    for (unsigned bit = 1; bit < 1U << 16U; bit *= 2) {
      value = static_cast<std::uint16_t>(value ^ bit);
      digests.insert(digest_of("a", values));
      value = static_cast<std::uint16_t>(value ^ bit);
    }
  }
  std::swap(values[2], values[3]);
  digests.insert(digest_of("a", values));

  stint::state whole;
  int cursor = 0;
  whole.add_small("cursor", cursor);
  stint::cpu::stream stream;
  stint::digester digester{stint::cpu{}};
  for (; cursor < 2; ++cursor) {
    digester.start(whole, stream);
    digests.insert(digester.result());
  }
  CHECK(digests.size() == 2 + 64 + 1 + 2);
}

TEST_CASE("the digests of a tensor's shards add up to that of the whole, on every platform") {
  const stint::dims shape{4, 5, 6};
  std::vector<std::int32_t> all(120);
  std::iota(all.begin(), all.end(), 0);
  const auto whole = digest_of("w", all, {shape});
  CHECK(whole == 4261189459262540522U);  // Worked out from the definition, in Python.

  const stint::view flat{all};
  CHECK(whole ==
        digest_of("w", flat.slice(0, 47), {shape, stint::flat_range{0, 47}, {"data"}}) +
            digest_of("w", flat.slice(47, 73), {shape, stint::flat_range{47, 120}, {"data"}}));

  std::vector boxes{stint::box{{1, 2, 1}, {2, 1, 3}}};
  stint::detail::subtract(stint::detail::whole_box(shape), stint::box{boxes[0]}, boxes);
  std::uint64_t sum = 0;
  for (const auto& part : boxes) {
    std::vector<std::int32_t> values;
    stint::detail::for_each_run(
        part, stint::detail::whole_box(shape), part, [&](auto from, auto /*to*/, auto count) {
          values.insert(values.end(), all.data() + from, all.data() + from + count);
        });
    sum += digest_of("w", values, {shape, part, {"tensor"}});
  }
  CHECK(sum == whole);
}

TEST_CASE("a node without processors, such as a GPU's, leads to the nearest that has some") {
  const test::scratch_dir sysfs;
  const auto put = [&](const char* key, const char* text) {
    sysfs.store().create(key, stint::detail::bytes_of(text));
  };
  put("online", "0-2,10\n");
  put("has_cpu", "0-1\n");
  put("node1/distance", "40 10 120 80\n");
  put("node2/distance", "80 120 10 11\n");
  put("node10/distance", "120 80 11 10\n");
  const auto nearest = [&](int node) {
    return stint::detail::nearest_node_with_cpus(node, sysfs.path()).value_or(-1);
  };
  CHECK(nearest(1) == 1);
  CHECK(nearest(2) == 0);
  CHECK(nearest(10) == 1);
  CHECK(nearest(-1) == -1);
}

TEST_CASE("a snapshot's file is bound to nodes with processors before it has pages") {
  using namespace stint::detail;
  struct near_node_0 : stint::cpu {
    static near_node_0 for_local_rank(int /*local_rank*/) { return {}; }

    std::optional<int> host_node() const {
      struct stat file{};
      ::fstat(fd, &file);
      CHECK(std::cmp_less_equal(file.st_blocks * 512, page_size()));  // That one is past the area.
      return 0;
    }

    int fd = -1;
  };
  const unique_fd memory{::memfd_create("snapshots", 0)};
  REQUIRE(::ftruncate(memory.get(), off_t{1} << 30) == 0);  // Sparse, as a host's is.
  staging_area area{std::make_shared<device_copier<near_node_0>>(near_node_0{{}, memory.get()}),
                    staging_area::file_range{memory.get(), 0}};
  area.reserve(4 * page_size(), 0);

  // The policy is the file's, so another mapping has it too.
  const auto again = map_file(memory.get(), 0, page_size(), PROT_READ);
  int policy = MPOL_DEFAULT;
  const bool is_allowed =
      ::syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, again.get(), MPOL_F_ADDR) == 0;
  if (is_allowed) CHECK(policy == MPOL_BIND);
}

TEST_SUITE_END();
