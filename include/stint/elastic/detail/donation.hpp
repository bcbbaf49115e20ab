#pragma once

#include <condition_variable>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/restore_plan.hpp>
#include <stint/net/detail/switchboard.hpp>

namespace stint::detail {

/// Serves this process's blocks to its peers, and fetches theirs. It has its own links and thread,
/// so that state never delays a heartbeat. TLS vouches for the bytes.
class donation_service {
 public:
  donation_service(process_id self, const std::string& address, std::string_view secret,
                   std::shared_ptr<copier> device, seconds timeout)
      : device_{std::move(device)}, timeout_{timeout}, board_{self, address, secret} {
    board_.start("stint-heal", seconds{1},
                 {[this](process_id peer, std::string frame) { receive(peer, std::move(frame)); },
                  [this](process_id peer, const std::string& why) { lose(peer, why); }});
  }

  const contact& self() const { return board_.self(); }

  /// The blocks are read only between this and `withdraw`.
  void offer(std::int64_t generation, const std::vector<block>& blocks) {
    const std::scoped_lock lock{offer_mutex_};
    generation_ = generation;
    blocks_ = &blocks;
  }

  void withdraw() {
    const std::scoped_lock lock{offer_mutex_};
    blocks_ = nullptr;
  }

  /// Throws `regroup` if the donor is lost, no longer offers, or `stop` is requested.
  void fetch(const contact& donor, std::int64_t generation, std::size_t block_index,
             std::size_t chunk, std::span<std::byte> into, const std::stop_token& stop) {
    std::unique_lock lock{reply_mutex_};
    const header question{0, ++serial_, generation, block_index, chunk};
    awaited_ = donor.id;
    reply_.reset();
    failure_.clear();
    board_.post([this, donor, question] { board_.send(donor, frame_of(question)); });
    replied_.wait_until(lock, stop, deadline_after(timeout_),
                        [&] { return reply_ || !failure_.empty(); });
    awaited_ = 0;
    if (!reply_ || reply_->size() != sizeof(header) + into.size()) {
      throw regroup{"a peer did not send its state" + (failure_.empty() ? "" : ": " + failure_)};
    }
    std::memcpy(into.data(), reply_->data() + sizeof(header), into.size());
    reply_.reset();
  }

 private:
  /// A question; or, with the chunk after it, the reply. A reply without one is a refusal.
  struct header {
    std::uint64_t is_reply;
    std::uint64_t serial;
    std::int64_t generation;
    std::uint64_t block_index;
    std::uint64_t chunk;
  };

  static std::string frame_of(const header& start, std::span<const std::byte> chunk = {}) {
    std::string frame;
    frame.reserve(channel::prefix_bytes + sizeof start + chunk.size());
    frame.append(reinterpret_cast<const char*>(&start), sizeof start);
    frame.append(reinterpret_cast<const char*>(chunk.data()), chunk.size());
    return frame;
  }

  void receive(process_id from, std::string frame) {
    header start{};
    if (frame.size() < sizeof start) throw regroup{"a frame is too short"};
    std::memcpy(&start, frame.data(), sizeof start);
    if (start.is_reply == 0) return board_.reply(from, serve(start));
    const std::scoped_lock lock{reply_mutex_};
    if (from != awaited_ || start.serial != serial_) return;
    reply_ = std::move(frame);
    replied_.notify_all();
  }

  std::string serve(header question) {
    question.is_reply = 1;
    const std::scoped_lock lock{offer_mutex_};
    if (blocks_ == nullptr || question.generation != generation_) return frame_of(question);
    const auto& wanted = blocks_->at(question.block_index);
    if (question.chunk >= chunks_in(wanted.bytes())) return frame_of(question);
    const auto size = size_of_chunk(question.chunk, wanted.bytes());
    const auto* bytes = wanted.data + question.chunk * chunk_bytes;
    if (!wanted.on_host) {
      if (!landing_) landing_ = device_->allocate_host(chunk_bytes);
      device_->enqueue(landing_.get(), bytes, size);
      device_->synchronize();
      bytes = landing_.get();
    }
    return frame_of(question, {bytes, size});
  }

  void lose(process_id peer, const std::string& why) {
    const std::scoped_lock lock{reply_mutex_};
    if (peer != awaited_) return;
    failure_ = why;
    replied_.notify_all();
  }

  std::shared_ptr<copier> device_;
  seconds timeout_;

  std::mutex offer_mutex_;
  std::int64_t generation_ = 0;
  const std::vector<block>* blocks_ = nullptr;
  std::shared_ptr<std::byte> landing_;

  std::mutex reply_mutex_;
  std::condition_variable_any replied_;
  std::uint64_t serial_ = 0;
  process_id awaited_ = 0;
  std::optional<std::string> reply_;
  std::string failure_;

  switchboard board_;
};

}  // namespace stint::detail
