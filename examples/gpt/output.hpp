// What a run shows besides its events: its progress, generated text, and logits.
#pragma once

#include <algorithm>
#include <cmath>
#include <fstream>
#include <random>

#include "gpt/corpus.hpp"

namespace gpt {

/// Prints a line about once a second, with the rates since the line before.
class progress {
 public:
  /// `peak_flops` is that of one rank, or 0 if it is unknown.
  progress(const settings& given, double flops_per_step, double peak_flops, int ranks,
           std::int64_t step)
      : settings_{&given},
        peak_rate_{peak_flops * ranks / flops_per_step},
        ranks_{ranks},
        shown_step_{step} {}

  void show(std::int64_t step, float loss) {
    const auto steps = settings_->training.steps;
    const auto now = std::chrono::steady_clock::now();
    const double passed = stint::seconds{now - shown_at_}.count();
    if (passed < 1 && step != steps && shown_any_) return;
    const double rate = static_cast<double>(step - shown_step_) / passed;
    const auto left = static_cast<std::int64_t>(static_cast<double>(steps - step) / rate);
    const auto mfu = peak_rate_ > 0 ? fmt::format("{:>4.1f}%", 100 * rate / peak_rate_) : "unknown";
    fmt::print("step {:>5}/{}  loss {:.3f}  {:>6.0f} tokens/s  MFU {}  ETA {}:{:02}  ranks {}\n",
               step, steps, loss, rate * settings_->tokens_per_step(), mfu, left / 60, left % 60,
               ranks_);
    std::fflush(stdout);
    shown_step_ = step;
    shown_at_ = now;
    shown_any_ = true;
  }

 private:
  const settings* settings_;
  double peak_rate_;  ///< Steps in a second, if all ranks computed at their peak.
  int ranks_;
  std::int64_t shown_step_;
  std::chrono::steady_clock::time_point shown_at_ = std::chrono::steady_clock::now();
  bool shown_any_ = false;
};

/// --sample: continues a line break by random bytes. All ranks call it, and get the same text.
std::string generate_text(auto& gen, auto& source, const settings& given) {
  constexpr float temperature = 0.8F;
  const auto section = gen.section("sampling", std::chrono::hours{1});
  std::mt19937_64 random{given.seed};
  std::string text = "\n";
  for (std::size_t i = 0; i < given.sample_bytes; ++i) {
    const auto length = std::min(text.size(), given.shape.context);
    batch prompt{length};
    for (const char byte : text.substr(text.size() - length))
      prompt.inputs.push_back(static_cast<unsigned char>(byte));
    auto odds = source.logits(prompt, length - 1);
    const float largest = std::ranges::max(odds);
    for (auto& each : odds) each = std::exp((each - largest) / temperature);
    text += static_cast<char>(std::discrete_distribution<int>{odds.begin(), odds.end()}(random));
  }
  return text;
}

/// A model that is barely trained writes any byte, so only printable ASCII is shown.
inline void print_sample(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c != '\n' && (c < ' ' || c > '~'); }, '?');
  fmt::print("\n--- generated text ---{}\n----------------------\n", text);
}

/// --logits: writes those of the first validation window, to compare with another implementation.
void write_logits(auto& gen, auto& source, const corpus& text, const std::string& path) {
  const auto section = gen.section("logits", std::chrono::hours{1});
  const auto logits = source.logits(text.read(gen, text.validation_windows(1)));
  if (!gen.is_coordinator()) return;
  std::ofstream file{path, std::ios::binary};
  file.write(reinterpret_cast<const char*>(logits.data()), std::ssize(logits) * 4);
  if (!file.flush()) throw stint::config_error{"cannot write " + path};
}

}  // namespace gpt
