#pragma once

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <span>
#include <string>
#include <vector>

#include <stint/core/error.hpp>

#include "parts.hpp"

namespace gpt {

/// A file of bytes: the first nine tenths to train on, the rest to validate with.
class corpus {
 public:
  corpus(const std::string& path, std::size_t context)
      : text_{read(path)}, context_{context}, split_{text_.size() * 9 / 10} {
    if (text_.empty()) throw stint::config_error{"the data file " + path + " is empty"};
    if (text_.size() - split_ <= context) {
      throw stint::config_error{
          fmt::format("the data file {} has {} bytes, but a context of {} needs at least {}", path,
                      text_.size(), context, 10 * context + 1)};
    }
  }

  std::string identity() const {
    return fmt::format("{} bytes with hash {:016x}", text_.size(),
                       XXH3_64bits(text_.data(), text_.size()));
  }

  /// A sample is the window that starts at that byte.
  std::uint64_t training_samples() const { return split_ - context_; }

  /// Windows that do not overlap, spread evenly if there are more than `most`.
  std::vector<std::uint64_t> validation_samples(std::size_t most) const {
    const auto windows = (text_.size() - split_ - 1) / context_;
    std::vector<std::uint64_t> starts(std::min(windows, most));
    for (std::size_t i = 0; i < starts.size(); ++i) {
      starts[i] = split_ + i * windows / starts.size() * context_;
    }
    return starts;
  }

  batch gather(std::span<const std::uint64_t> samples) const {
    batch result{context_};
    for (const auto start : samples) {
      const auto* window = &text_[start];
      result.inputs.insert(result.inputs.end(), window, window + context_);
      result.targets.insert(result.targets.end(), window + 1, window + context_ + 1);
    }
    return result;
  }

 private:
  static std::vector<std::uint8_t> read(const std::string& path) {
    std::error_code problem;
    const auto size = std::filesystem::file_size(path, problem);
    std::vector<std::uint8_t> bytes(problem ? 0 : size);
    std::ifstream file{path, std::ios::binary};
    if (!problem && !file.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes))) {
      problem = {errno, std::generic_category()};
    }
    if (problem) {
      throw stint::config_error{"cannot read the data file " + path + ": " + problem.message()};
    }
    return bytes;
  }

  std::vector<std::uint8_t> text_;
  std::size_t context_;
  std::size_t split_;
};

}  // namespace gpt
