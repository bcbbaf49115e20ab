#pragma once

#include <fmt/core.h>

#include <thread>

#include <stint/data/data_loader.hpp>
#include <stint/stint.hpp>

#include "gpt/settings.hpp"
#include "stores.hpp"

namespace gpt {

/// The text or token files: the first nine tenths to train on, the rest to validate with. A window
/// of `context` tokens starts at every token, and is known by that position.
class corpus {
 public:
  explicit corpus(const settings& given)
      : context_{given.shape.context}, windows_{open(given)}, loader_{training_, given.seed} {}

  std::string identity() const { return training_.identity(); }
  void add_cursor_to(stint::state& whole) { loader_.add_to(whole); }

  /// This rank's share of the step's batch, which has that many sequences in all.
  batch next_batch(auto& gen, std::int64_t sequences) {
    return retry(gen, [&] { return loader_.next(sequences, gen.mesh().along("data")); });
  }

  batch share_of_last_batch(auto& gen, stint::position share) const {
    return retry(gen, [&] { return training_.read(loader_.dealt_to(share)); });
  }

  /// Windows that do not overlap, spread evenly if there are more than `most`.
  std::vector<std::uint64_t> validation_windows(std::size_t most) const {
    const auto windows = (tokens_ - split_ - 1) / context_;
    std::vector<std::uint64_t> starts(std::min(windows, most));
    for (std::size_t i = 0; i < starts.size(); ++i) {
      starts[i] = split_ + i * windows / starts.size() * context_;
    }
    return starts;
  }

  batch read(auto& gen, std::span<const std::uint64_t> starts) const {
    return retry(gen, [&] { return windows_.read({starts.begin(), starts.end()}); });
  }

 private:
  static stint::token_dataset open(const settings& given) {
    const auto context = given.shape.context;
    const auto [folder, name] = open_parent(given.data);
    stint::token_dataset all{folder,
                             {name},
                             {.context = static_cast<std::int64_t>(context),
                              .stride = 1,
                              .format = given.data_format,
                              .vocabulary = static_cast<std::int32_t>(given.shape.vocabulary),
                              .threads = given.data.find("://") == std::string::npos ? 1 : 8}};
    const auto tokens = all.samples() + context;
    if (tokens > 10 * context) return all;
    throw stint::config_error{
        fmt::format("the data {} has {} tokens, but a context of {} needs at least {}", given.data,
                    tokens, context, 10 * context + 1)};
  }

  /// Retries a read each second for half an hour, since exiting would lose the state in memory.
  batch retry(auto& gen, auto read_rows) const {
    constexpr std::chrono::minutes limit{30};
    const auto begun = std::chrono::steady_clock::now();
    stint::registration section;
    for (bool is_first = true;; is_first = false) try {
        auto rows = read_rows();
        return {context_, std::move(rows.inputs), std::move(rows.targets)};
      } catch (const stint::storage_error& problem) {
        if (std::chrono::steady_clock::now() - begun > limit) throw;
        if (is_first) section = gen.section("waiting for data", limit);
        if (is_first) fmt::print(stderr, "waiting for data: {}\n", problem.what());
        gen.steps_remain(0);  // Throws if the generation has ended.
        std::this_thread::sleep_for(std::chrono::seconds{1});
      }
  }

  std::size_t context_;
  stint::token_dataset windows_;
  std::size_t tokens_ = windows_.samples() + context_;
  std::size_t split_ = tokens_ * 9 / 10;
  stint::token_dataset training_ = windows_.subset({0, std::int64_t(split_ - context_)});
  stint::data_loader loader_;
};

}  // namespace gpt
