#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

// How stint's and Open MPI's collectives are timed. bench/peers/collectives_peer.py does the same.
namespace bench {

inline constexpr std::size_t most_floats = (std::size_t{64} << 20U) / sizeof(float);

/// A call that returns once it has ended, on a whole buffer of so many floats.
using collective = std::pair<std::string, std::function<void(std::size_t count)>>;

/// Times batches of back-to-back calls, and gives JSON with the seconds of one call in each batch,
/// by collective and bytes. `slowest` gives the largest of the ranks' values.
inline std::string time_collectives(const std::vector<collective>& collectives,
                                    const std::function<double(double)>& slowest) {
  constexpr int batches = 5;
  std::ostringstream json;
  for (const char* opening = "{"; const auto& [name, call] : collectives) {
    json << std::exchange(opening, ", ") << '"' << name << "\": ";
    for (const char* next = "{";
         const std::size_t bytes : {4U << 10U, 64U << 10U, 1U << 20U, 64U << 20U}) {
      const auto calls = std::min<std::size_t>((std::size_t{64} << 20U) / bytes, 100);
      const auto time_batch = [&, &once = call] {
        const auto start = std::chrono::steady_clock::now();
        for (std::size_t i = 0; i < calls; ++i) once(bytes / sizeof(float));
        const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
        return slowest(took.count() / static_cast<double>(calls));
      };
      time_batch();  // To warm up.
      json << std::exchange(next, ", ") << '"' << bytes << "\": [" << time_batch();
      for (int batch = 1; batch < batches; ++batch) json << ", " << time_batch();
      json << ']';
    }
    json << '}';
  }
  return json.str() + '}';
}

}  // namespace bench
