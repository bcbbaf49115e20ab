#pragma once

#include <numeric>

#include <stint/data/data_loader.hpp>

#include "support.hpp"

namespace test::data {

using stint::config_error;
using stint::data_loader;
using stint::token_dataset;
using tokens = std::vector<std::int32_t>;
using indices = std::vector<std::uint64_t>;

inline tokens counting(std::int32_t first, std::size_t count) {
  tokens values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

inline std::string packed(const tokens& values, std::size_t width) {
  std::string bytes;
  for (const auto& each : values) bytes.append(reinterpret_cast<const char*>(&each), width);
  return bytes;
}

struct folder : test::scratch_dir {
  void put(const std::string& key, const std::string& bytes) const {
    store().replace(key, stint::detail::bytes_of(bytes));
  }

  token_dataset open(const std::string& key, const stint::dataset_options& options = {4}) const {
    return {store(), {key}, options};
  }

  void save(stint::state& state, std::int64_t step = 1) const {
    stint::cpu::stream stream;
    stint::checkpointer<stint::cpu> checkpoints{store()};
    checkpoints.save(state, {0, 1}, {1, step}, stream);
    checkpoints.flush();
  }

  void restore(stint::state& state, std::vector<std::string> allowed = {}) const {
    stint::checkpointer<stint::cpu> checkpoints{store(), {.allow_change = std::move(allowed)}};
    REQUIRE(checkpoints.restore(state).has_value());
  }
};

/// The `.idx` for documents of those lengths, in tokens of a type with that code and width.
inline std::string megatron_index(const tokens& lengths, char type, std::size_t width) {
  std::string bytes{"MMIDIDX\0\0", 9};
  const auto add = [&](std::uint64_t number) {
    bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
  };
  add(1);
  bytes += type;
  add(lengths.size());
  add(lengths.size() + 1);
  bytes += packed(lengths, 4);
  std::uint64_t offset = 0;
  for (const auto each : lengths) add(std::exchange(offset, offset + std::size_t(each) * width));
  for (std::size_t i = 0; i <= lengths.size(); ++i) add(i);
  return bytes;
}

}  // namespace test::data
