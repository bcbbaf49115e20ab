#pragma once

#include <fmt/core.h>

#include <cstdlib>
#include <map>

#include <stint/checkpoint/pretrained.hpp>
#include <stint/parallel/sharded_parameters.hpp>
#include <stint/store/wrappers.hpp>

#include "gpt/model/parts.hpp"
#include "stores.hpp"

namespace gpt {

/// --init-from: the weights of Hugging Face's GPT-2, or of a checkpoint or export of this program.
class pretrained {
 public:
  explicit pretrained(const std::string& location) : location_{location}, files_{open(location)} {
    for (const auto& each : stint::list_tensors(files_.first, files_.second)) {
      if (each.name.starts_with(wrapper)) prefix_ = wrapper;
      shapes_[each.name] = each.shape;
    }
  }

  /// The stored model's shape. Only a `config.json` or a manifest tells the heads; else they are 0.
  architecture shape() const {
    architecture found{0, heads(), extent("wte.weight", 1), extent("wpe.weight", 0),
                       extent("wte.weight", 0)};
    while (shapes_.contains(fmt::format("{}h.{}.ln_1.weight", prefix_, found.layers))) {
      ++found.layers;
    }
    return found;
  }

  /// Loads this rank's shards of the weights. A shorter context takes the first positions.
  template <class Engine>
  void load(stint::sharded_parameters<typename Engine::communicator>& target,
            Engine& engine) const {
    stint::state weights;
    target.initialise(engine.stream(), [&](const stint::parameter_shard& shard) {
      auto where = shard.where;
      if (shard.name == "wpe.weight") {
        where.shape[0] = std::max(where.shape[0], std::int64_t(extent(shard.name, 0)));
        where.split_over = {"positions"};
      }
      weights.add(shard.name, shard.weights, where);
    });
    stint::load_pretrained(weights, files_.first, files_.second,
                           {.stored_name = [&](const std::string& name) { return prefix_ + name; },
                            .allow_extra = true,
                            .convert_floats = true},
                           engine.device());
  }

 private:
  static constexpr const char* wrapper = "transformer.";

  static bool is_one_file(const std::string& key) {
    return key.ends_with(".safetensors") || key.ends_with(".json");
  }

  /// Opens the files, with the job's key and cache if they are encrypted.
  static std::pair<stint::any_store, std::string> open(const std::string& location) {
    const auto [parent, key] = open_parent(location);
    if (is_one_file(key)) return {parent, key};
    const auto folder = open_existing(location);
    return {folder.list("stint-keys").empty() ? folder : stint::store_wrappers{}(folder), ""};
  }

  std::size_t heads() const {
    for (const auto* name : {"config.json", "manifest.json"}) {
      std::string text(files_.first.size(name).value_or(0), '\0');
      files_.first.read(name, 0, std::as_writable_bytes(std::span{text}));
      const auto at = std::min(text.find(R"("n_head")"), text.find(R"("--heads")"));
      const auto digits = text.find_first_of("0123456789", at);
      if (digits != std::string::npos) return std::strtoul(&text[digits], nullptr, 10);
    }
    return 0;
  }

  std::size_t extent(const std::string& name, std::size_t dimension) const {
    const auto found = shapes_.find(prefix_ + name);
    if (found == shapes_.end() || found->second.size() != 2 || found->second[dimension] < 1) {
      throw stint::config_error{location_ + " is no GPT-2: it has no matrix " + name};
    }
    return static_cast<std::size_t>(found->second[dimension]);
  }

  std::string location_;
  std::pair<stint::any_store, std::string> files_;
  std::string prefix_;
  std::map<std::string, stint::dims> shapes_;
};

}  // namespace gpt
