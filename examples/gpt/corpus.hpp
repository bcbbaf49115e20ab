#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/data/token_dataset.hpp>

#include "parts.hpp"
#include "stores.hpp"

namespace gpt {

/// Text or token files: the first nine tenths to train on, the rest to validate with. A sample is
/// the window that starts at a token.
class corpus {
 public:
  corpus(const std::string& location, stint::token_format format, const architecture& shape)
      : windows_{open(location, format, shape)},
        context_{shape.context},
        tokens_{windows_.samples() + context_},
        split_{tokens_ * 9 / 10} {
    if (tokens_ - split_ > context_) return;
    throw stint::config_error{
        fmt::format("the data {} has {} tokens, but a context of {} needs at least {}", location,
                    tokens_, context_, 10 * context_ + 1)};
  }

  stint::token_dataset training() const {
    return windows_.subset({0, static_cast<std::int64_t>(split_ - context_)});
  }

  /// Windows that do not overlap, spread evenly if there are more than `most`.
  std::vector<std::uint64_t> validation_samples(std::size_t most) const {
    const auto windows = (tokens_ - split_ - 1) / context_;
    std::vector<std::uint64_t> starts(std::min(windows, most));
    for (std::size_t i = 0; i < starts.size(); ++i) {
      starts[i] = split_ + i * windows / starts.size() * context_;
    }
    return starts;
  }

  batch read(std::span<const std::uint64_t> samples) const {
    return as_batch(windows_.read({samples.begin(), samples.end()}));
  }

  batch as_batch(stint::token_batch rows) const {
    return {context_, std::move(rows.inputs), std::move(rows.targets)};
  }

 private:
  static stint::token_dataset open(const std::string& location, stint::token_format format,
                                   const architecture& shape) {
    const auto [folder, name] = open_parent(location);
    return {folder,
            {name},
            {.context = static_cast<std::int64_t>(shape.context),
             .stride = 1,
             .format = format,
             .vocabulary = static_cast<std::int32_t>(shape.vocabulary),
             .threads = location.find("://") == std::string::npos ? 1 : 8}};
  }

  stint::token_dataset windows_;
  std::size_t context_;
  std::size_t tokens_;
  std::size_t split_;
};

}  // namespace gpt
