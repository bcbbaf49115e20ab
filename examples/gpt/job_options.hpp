#pragma once

#include <fmt/core.h>
#include <fnmatch.h>

#include <string>
#include <vector>

#include <stint/job/options.hpp>
#include <stint/store/wrappers.hpp>

#include "settings.hpp"
#include "stores.hpp"

namespace gpt {

/// The loader guards its data and seed itself. Leave to change a flag extends to its guard.
inline void extend_to_loader(std::vector<std::string>& allowed) {
  for (const auto& pattern : std::vector{allowed}) {
    const auto allows = [&](const char* flag) { return ::fnmatch(pattern.c_str(), flag, 0) == 0; };
    if (allows("--data")) allowed.emplace_back("data.cursor.samples");
    if (allows("--seed")) allowed.emplace_back("data.cursor.seed");
  }
}

/// The environment's options, and what the command line adds to them.
inline stint::options job_options(const settings& given, const std::string& data_identity) {
  auto options = stint::options::from_environment();
  if (const auto tensor = static_cast<int>(given.tensor_ranks); tensor > 1) {
    if (options.ranks % tensor != 0) {
      throw stint::config_error{
          fmt::format("the number of ranks, {}, is not a multiple of --tensor-parallel {}",
                      options.ranks, tensor)};
    }
    options.axes = {{"data"}, {"tensor", tensor}};
  }
  options.checkpoint_every = given.checkpoint_every;
  options.notices = true;
  options.stores = known_stores();
  options.wrap_checkpoints = stint::store_wrappers{};
  options.fingerprint = {{"--data", data_identity},
                         {"--seed", std::to_string(given.seed)},
                         {"--layers", std::to_string(given.shape.layers)},
                         {"--heads", std::to_string(given.shape.heads)},
                         {"--width", std::to_string(given.shape.width)},
                         {"--context", std::to_string(given.shape.context)},
                         {"--vocabulary", std::to_string(given.shape.vocabulary)}};
  extend_to_loader(options.allow.fingerprint);
  options.live_fingerprint = {{"--steps", std::to_string(given.training.steps)},
                              {"--batch", std::to_string(given.batch)},
                              {"--rate", fmt::format("{}", given.training.peak_rate)},
                              {"--logits", given.logits_file.empty() ? "off" : "on"},
                              {"--validate-every", std::to_string(given.validate_every)},
                              {"--cross-check-every", std::to_string(given.cross_check_every)},
                              {"--device", given.device},
                              {"--exact", given.exact ? "on" : "off"},
                              {"--zero", given.zero ? "on" : "off"},
                              {"--tensor-parallel", std::to_string(given.tensor_ranks)}};
  // Tensor ranks generate the text together.
  if (given.tensor_ranks > 1)
    options.live_fingerprint["--sample"] = std::to_string(given.sample_bytes);
  return options;
}

}  // namespace gpt
