#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include <stint/core/time.hpp>

namespace stint {
namespace detail {

/// A number that remembers the variable that it was taken from. `{.loss = sum[0]}` is evaluated
/// before `commit` has waited for the all-reduce into `sum`, so `commit` reads it again.
class traced_number : public std::optional<double> {
 public:
  traced_number() = default;

  template <class T>
    requires(!std::same_as<std::remove_cvref_t<T>, traced_number>) &&
            std::convertible_to<T, std::optional<double>>
  traced_number(T&& number) : optional(std::as_const(number)) {
    if constexpr (std::is_lvalue_reference_v<T> && std::floating_point<std::remove_cvref_t<T>>) {
      source_ = &number;
      read_ = [](const void* at) -> double {
        return *static_cast<const std::remove_cvref_t<T>*>(at);
      };
    }
  }

  /// Null if it was computed.
  const void* source() const { return source_; }
  void read_again() { emplace(read_(source_)); }

 private:
  const void* source_ = nullptr;
  double (*read_)(const void*) = nullptr;
};

}  // namespace detail

/// What a rank says about a step when it commits it.
struct step_report {
  /// For the event log, which takes the coordinator's values. Give those of the global batch.
  /// A loss that is not finite skips the step.
  detail::traced_number loss{};
  double flops = 0;
  /// If any rank sets this, the step counts and the data moves on, but no rank updates.
  bool skip = false;
  /// The size of this rank's share, if shares differ. It is timed only against ranks with the same.
  std::int64_t work = 0;
  /// How long it waited for data, other than in a `data_loader` that is part of the state.
  seconds data_wait{};
  /// How long it computed. By default, that is all but its waits in collectives on the stream of
  /// the commit, which leaves out a graph's, and those of other libraries.
  std::optional<seconds> compute{};
  /// Give another number, on all ranks, when steps begin to cost more or less for a reason that the
  /// batch, `flops` and `work` do not show. Their pace is compared only within one phase.
  std::int64_t phase = 0;
  /// Further numbers of the global batch, such as the gradient's norm, in the same order in each
  /// step. A spike in one of them, or in the loss, has the step replayed.
  std::vector<double> metrics{};
  /// The loss of this rank's share, before any sum over the ranks. It lets a replay name a rank.
  std::optional<double> local_loss{};
};

}  // namespace stint
