#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stint/core/time.hpp>
#include <stint/device/detail/digest_terms.hpp>

// Test data and timing for the active checks.
namespace stint::detail {

/// Two square matrices whose product can be checked without computing it. Each element is the sum
/// of a small whole number for its row and one for its column, so every sum is exact even in BF16
/// with fp32 accumulation.
class known_product {
 public:
  explicit known_product(std::size_t n) : n_{n}, terms_(4 * n) {
    for (std::size_t i = 0; i < terms_.size(); ++i) terms_[i] = int(scramble(i + 1) % 9) - 4;
  }

  std::size_t elements() const { return n_ * n_; }
  double flops() const { return 2 * double(n_) * double(elements()); }

  /// Row-major. `which` is 0 for the left matrix and 1 for the right.
  template <class T>
  void fill(std::size_t which, std::span<T> matrix) const {
    for (std::size_t i = 0; i < n_; ++i) {
      for (std::size_t j = 0; j < n_; ++j) {
        matrix[i * n_ + j] = T{float(term(2 * which, i) + term(2 * which + 1, j))};
      }
    }
  }

  /// Describes the first wrong element, if there is one.
  std::optional<std::string> fault_in(std::span<const float> product) const {
    int left = 0;
    int right = 0;
    int both = 0;
    for (std::size_t k = 0; k < n_; ++k) {
      left += term(1, k);
      right += term(2, k);
      both += term(1, k) * term(2, k);
    }
    for (std::size_t i = 0; i < n_; ++i) {
      for (std::size_t j = 0; j < n_; ++j) {
        const int wanted = term(0, i) * (right + int(n_) * term(3, j)) + both + left * term(3, j);
        if (product[i * n_ + j] == float(wanted)) continue;
        using std::to_string;
        return "element " + to_string(i) + ", " + to_string(j) + " of a known product is " +
               to_string(product[i * n_ + j]) + ", not " + to_string(wanted);
      }
    }
    return std::nullopt;
  }

 private:
  int term(std::size_t side, std::size_t index) const { return terms_[side * n_ + index]; }

  std::size_t n_;
  std::vector<int> terms_;
};

/// Fills memory with words that depend on their place, so that a misplaced word shows too.
inline void fill_pattern(std::span<std::byte> memory) {
  auto* words = reinterpret_cast<std::uint64_t*>(memory.data());
  for (std::size_t i = 0; i < memory.size() / 8; ++i) words[i] = (i + 1) * 0x9e3779b97f4a7c15;
}

/// The shortest time of several tries, in seconds. Noise only ever adds time.
inline double best_of(int tries, const std::function<void()>& action) {
  auto best = time_taken(std::cref(action));
  while (--tries > 0) best = std::min(best, time_taken(std::cref(action)));
  return std::max(best.count(), 1e-9);
}

}  // namespace stint::detail
