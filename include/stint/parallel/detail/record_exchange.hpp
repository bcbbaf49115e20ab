#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>

#include <stint/comm/communicator.hpp>
#include <stint/core/error.hpp>
#include <stint/device/buffer.hpp>

namespace stint::detail {

/// Exchanges a few words between the threads of a group's ranks, through the device's memory.
///
/// The caller makes decisions by these words before any commit, and a collective that a peer has
/// aborted can seem to succeed. So each record ends with a checksum, and garbage throws `regroup`.
template <communicator Communicator>
class record_exchange {
  using stream = stream_of<Communicator>;

 public:
  using word = std::uint64_t;

  record_exchange(Communicator& group, std::size_t words)
      : group_{&group},
        stride_{words + 1},
        one_way_{stride_ * static_cast<std::size_t>(group.size())},
        on_host_{group.device().allocate_host(2 * one_way_ * sizeof(word)), 2 * one_way_},
        on_device_{group.device(), 2 * one_way_} {}

  std::span<word> record_for(int peer) const { return record_at(peer); }
  std::span<const word> record_from(int peer) const { return record_at(group_->size() + peer); }

  /// Sends each rank its record, and blocks until all are here.
  void all_to_all(stream& on) {
    exchange(on, [&](view sent, view received) { group_->all_to_all(sent, received, on); });
  }

  /// The same, but all ranks get `record_for(0)`.
  void all_gather(stream& on) {
    exchange(on, [&](view sent, view received) {
      group_->all_gather(sent.slice(0, stride_), received, on);
    });
  }

 private:
  std::span<word> record_at(int index) const {
    return {on_host_.data() + static_cast<std::size_t>(index) * stride_, stride_ - 1};
  }

  word& checksum_at(int index) const { return record_at(index).data()[stride_ - 1]; }

  /// FNV-1a by words. That of zeros is not zero.
  static word checksum_of(std::span<const word> record) {
    word sum = 0xcbf29ce484222325;
    for (const auto each : record) sum = (sum ^ each) * 0x100000001b3;
    return sum;
  }

  template <class Collective>
  void exchange(stream& on, Collective collective) {
    const int ranks = group_->size();
    for (int peer = 0; peer < ranks; ++peer) checksum_at(peer) = checksum_of(record_at(peer));
    auto* arrivals = on_host_.data() + one_way_;
    std::fill_n(arrivals, one_way_, 0);  // The last exchange's records would pass the check.

    const view both{on_device_};
    const auto received = both.slice(one_way_, one_way_);
    group_->device().copy(both.data(), on_host_.data(), both.bytes(), on);
    collective(both.slice(0, one_way_), received);
    group_->device().copy(arrivals, received.data(), received.bytes(), on);
    const auto problem = exception_from([&] { group_->wait(); });
    on.synchronize();
    if (problem) std::rethrow_exception(problem);

    for (int peer = 0; peer < ranks; ++peer) {
      if (checksum_at(ranks + peer) != checksum_of(record_from(peer)))
        throw regroup{"a collective gave garbage for rank " + std::to_string(peer)};
    }
  }

  Communicator* group_;
  std::size_t stride_;
  std::size_t one_way_;
  buffer<word> on_host_;  ///< The records that go out, and then those that come in.
  buffer<word> on_device_;
};

/// Collective, and blocks. Throws `config_error` on all ranks unless they give the same `settings`,
/// of which the first 160 characters count.
template <communicator Communicator>
void require_same_on_ranks(Communicator& group, const std::string& component,
                           const std::string& settings) {
  constexpr std::size_t most_characters = 160;
  record_exchange texts{group, most_characters / sizeof(std::uint64_t)};
  stream_of<Communicator> own{group.device()};
  auto padded = settings;
  padded.resize(most_characters);
  std::memcpy(texts.record_for(0).data(), padded.data(), padded.size());
  texts.all_gather(own);

  const auto text_of = [&](int rank) {
    const auto* text = reinterpret_cast<const char*>(texts.record_from(rank).data());
    return std::string{text, std::find(text, text + most_characters, '\0')};
  };
  for (int rank = 1; rank < group.size(); ++rank) {
    if (text_of(rank) == text_of(0)) continue;
    throw config_error{"all ranks of a group must make the same " + component +
                       ", but its rank 0 has " + text_of(0) + ", and its rank " +
                       std::to_string(rank) + " has " + text_of(rank)};
  }
}

}  // namespace stint::detail
