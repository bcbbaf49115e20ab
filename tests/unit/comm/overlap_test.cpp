// The stages of a save and of a restore overlap. Here one of the device's copies goes on only once
// the other stage has got ahead of it.
#include <atomic>

#include "support.hpp"

namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20U;

struct gate {
  explicit gate(int copy) : held_copy{copy} {}

  int held_copy;
  std::atomic<int> copies = 0;
  std::promise<void> opened;
  std::once_flag opening;
  bool was_opened = false;

  void open() {
    std::call_once(opening, [&] { opened.set_value(); });
  }
};

struct gated_cpu : stint::cpu {
  static gated_cpu for_local_rank(int /*local_rank*/) { return {}; }

  void copy(void* to, const void* from, std::size_t bytes, stream& on) const {
    if (bytes >= mebibyte && ++at->copies == at->held_copy) {
      on.enqueue([held = at] {
        const auto outcome = held->opened.get_future().wait_for(stint::seconds{60});
        held->was_opened = outcome == std::future_status::ready;
      });
    }
    cpu::copy(to, from, bytes, on);
  }

  gate* at = nullptr;
};

/// Opens the gate when it has written, or is asked to read, 8 MiB into a shard.
struct opening_store : stint::directory_store {
  gate* at;

  bool create_streaming(const std::string& key, std::span<const std::byte> bytes,
                        const stint::arrival& await) const {
    return directory_store::create_streaming(key, bytes, [&](std::size_t end) {
      if (end == 16 * mebibyte) at->open();
      await(end);
    });
  }

  std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                  std::span<std::byte> into) const {
    if (offset / (4 * mebibyte) == 2) at->open();
    return directory_store::read(key, offset, into);
  }
};

}  // namespace

TEST_SUITE_BEGIN("overlap");

TEST_CASE("a shard is written while it is copied out, and read while it is copied in") {
  const test::scratch_dir dir;
  std::vector<std::uint8_t> weights(40 * mebibyte, 7);
  stint::state state;
  state.add("w", weights);
  stint::cpu::stream stream;

  gate second_chunk{9};  // A chunk of the staging area is eight copies.
  stint::checkpointer saver{
      opening_store{dir.store(), &second_chunk}, {}, gated_cpu{{}, &second_chunk}};
  saver.save(state, {}, {1, 1}, stream);
  saver.flush();
  CHECK(second_chunk.was_opened);

  std::ranges::fill(weights, 0);
  gate first_chunk{1};
  stint::checkpointer{opening_store{dir.store(), &first_chunk}, {}, gated_cpu{{}, &first_chunk}}
      .restore(state);
  CHECK(first_chunk.was_opened);
  CHECK(std::ranges::count(weights, 7) == std::ssize(weights));
}

TEST_CASE("a store that cannot stream is given only complete shards") {
  struct plain_store : stint::directory_store {
    void create_streaming() const = delete;
  };
  const test::scratch_dir dir;
  std::vector<std::uint8_t> weights(40 * mebibyte);
  stint::state state;
  state.add("w", weights);
  stint::cpu::stream stream;
  stint::checkpointer<stint::cpu> saver{plain_store{dir.store()}};
  stream.enqueue([&] { std::ranges::fill(weights, 7); });
  saver.save(state, {}, {1, 1}, stream);
  saver.flush();
  const auto saved = stint::list_checkpoints(dir.store()).at(0);
  CHECK(stint::verify_checkpoint(stint::directory_store{saved.path}, "").empty());
}

TEST_SUITE_END();
