#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <stint/data/options.hpp>

#include "parts.hpp"
#include "recipe.hpp"

namespace gpt {

struct settings {
  std::string data;
  stint::token_format data_format = stint::token_format::automatic;
  std::string device;
  std::string init_from;
  std::string logits_file;
  architecture shape;
  recipe training;
  std::int64_t batch = 12;
  std::uint64_t seed = 1337;
  std::int64_t checkpoint_every = 100;
  std::int64_t validate_every = 500;
  std::int64_t cross_check_every = 0;
  std::size_t sample_bytes = 300;
  bool exact = false;
  bool zero = false;
  std::size_t tensor_ranks = 1;
};

/// Nothing if only help was asked for. The first of the `devices` is the default.
std::optional<settings> read_settings(int argc, char** argv,
                                      const std::vector<std::string>& devices);

}  // namespace gpt
