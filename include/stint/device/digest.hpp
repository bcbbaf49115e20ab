#pragma once

#include <cstdint>
#include <cstring>
#include <memory>

#include <stint/core/state.hpp>
#include <stint/device/buffer.hpp>
#include <stint/device/cpu.hpp>
#include <stint/device/detail/digest_terms.hpp>

namespace stint {
namespace detail {

inline void add_terms(const digest_terms& terms, std::uint64_t* sum, cpu::stream& on) {
  on.enqueue([=] { *sum += sum_on_host(terms); });
}

}  // namespace detail

/// Computes a 64-bit digest of a state where it lies, so that only eight bytes reach the host. For
/// `cuda`, include <stint/device/cuda_digest.cuh>.
///
/// The digest is the sum of one hash for each element, of its tensor's name, its global position
/// and its bits. So it is the same on every device, replicas agree, and the digests of a tensor's
/// shards add up to that of the whole. Any change to one element changes it. It is not a defence
/// against an attacker.
template <device Device>
class digester {
 public:
  explicit digester(const Device& where)
      : device_{where},
        sum_{where, 1},
        sum_on_host_{where.allocate_host(sizeof(std::uint64_t))},
        done_{where} {}

  digester(const digester&) = delete;
  digester& operator=(const digester&) = delete;

  ~digester() try { done_.synchronize(); } catch (const std::exception&) {
    return;  // A device that has failed no longer uses the buffers.
  }

  /// Starts a digest of the tensors as they are once `on` gets here, and of the small values as
  /// they are now.
  void start(const state& whole, typename Device::stream& on) {
    done_.synchronize();
    const auto& contents = detail::state_access::of(whole);
    std::uint64_t small_values = 0;
    for (const auto& each : contents.blocks) {
      if (!each.on_host) continue;
      small_values += detail::sum_on_host({each, contents.small_values.at(each.name).live});
    }
    std::memcpy(sum_on_host_.get(), &small_values, sizeof small_values);
    device_.copy(sum_.data(), sum_on_host_.get(), sizeof small_values, on);
    for (const auto& each : contents.blocks) {
      if (each.on_host || each.bytes() == 0) continue;
      add_terms(detail::digest_terms{each, each.data}, sum_.data(), on);
    }
    device_.copy(sum_on_host_.get(), sum_.data(), sizeof small_values, on);
    done_.record(on);
  }

  /// Waits for the last `start`.
  std::uint64_t result() {
    done_.synchronize();
    std::uint64_t sum = 0;
    std::memcpy(&sum, sum_on_host_.get(), sizeof sum);
    return sum;
  }

 private:
  Device device_;
  buffer<std::uint64_t> sum_;
  std::shared_ptr<std::byte> sum_on_host_;
  typename Device::event done_;
};

}  // namespace stint
