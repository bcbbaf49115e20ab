#pragma once

#include <stint/data/options.hpp>
#include <stint/job/options.hpp>

#include "gpt/main.hpp"
#include "gpt/model/optimizer.hpp"
#include "gpt/model/parts.hpp"
#include "gpt/parallelism.hpp"

namespace gpt {

/// The command line. `train_gpt --help` explains each field.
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
  parallelism layout;

  double tokens_per_step() const { return double(batch) * double(shape.context); }
  float weight_of_token() const { return static_cast<float>(1 / tokens_per_step()); }
};

/// Parses the command line, or gives nothing for --help. The first of `devices` is the default.
std::optional<settings> read_settings(program which, int argc, char** argv,
                                      const std::vector<std::string>& devices);

/// stint's options: those of the environment, and what the command line adds to them.
stint::options job_options(const settings& given, const std::string& data_identity);

}  // namespace gpt
