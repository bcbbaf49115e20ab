#pragma once

#include "gpt/model/kernels.hpp"

// The kernels of a mixture of experts. Each is called for a token's row, unless it says otherwise.
namespace gpt::kernels {

/// Which experts the tokens go to.
struct routing_table {
  float* probabilities;  ///< Of each expert.
  std::int32_t* choices;
  size_t experts;
  size_t top_k;
  size_t width;

  /// Where the probability of a token's choice is.
  STINT_HOST_DEVICE size_t place_of(size_t row, size_t choice) const {
    return row * experts + size_t(choices[row * top_k + choice]);
  }
};

/// Turns scores into probabilities, and picks the largest. The choices are valid even for NaN.
struct choose_experts {
  routing_table table;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    float* p = table.probabilities + row * table.experts;
    std::int32_t* chosen = table.choices + row * table.top_k;
    team.each(1, [&](size_t /*only*/) {
      size_t best = 0;
      for (size_t i = 1; i < table.experts; ++i) best = p[i] > p[best] ? i : best;
      size_t second = best == 0 ? table.experts - 1 : 0;
      for (size_t i = 0; i < table.experts; ++i)
        second = i != best && p[i] > p[second] ? i : second;
      chosen[0] = std::int32_t(best);
      if (table.top_k > 1) chosen[1] = std::int32_t(second);

      const float largest = p[best];
      float sum = 0;
      for (size_t i = 0; i < table.experts; ++i) sum += p[i] = exponential(p[i] - largest);
      for (size_t i = 0; i < table.experts; ++i) p[i] /= sum;
    });
  }
};

template <class Real>
struct mix_results {
  routing_table table;
  const Real* results;
  float* x;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    float* out = x + row * table.width;
    for (size_t choice = 0; choice < table.top_k; ++choice) {
      const float gate = table.probabilities[table.place_of(row, choice)];
      const Real* result = results + (row * table.top_k + choice) * table.width;
      team.each(table.width, [&](size_t i) { out[i] += gate * float(result[i]); });
    }
  }
};

/// Sets the gradients of the probabilities, and replaces the results by theirs.
template <class Real>
struct mix_results_backward {
  routing_table table;
  const float* dx;
  Real* results;
  float* dprobabilities;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    const float* dy = dx + row * table.width;
    team.each(1, [&](size_t /*only*/) {
      for (size_t i = 0; i < table.experts; ++i) dprobabilities[row * table.experts + i] = 0;
    });
    for (size_t choice = 0; choice < table.top_k; ++choice) {
      const auto place = table.place_of(row, choice);
      const float gate = table.probabilities[place];
      Real* result = results + (row * table.top_k + choice) * table.width;
      const float dgate = team.sum(table.width, [&](size_t i) { return dy[i] * float(result[i]); });
      team.each(1, [&](size_t /*only*/) { dprobabilities[place] = dgate; });
      team.each(table.width, [&](size_t i) { result[i] = Real(gate * dy[i]); });
    }
  }
};

template <class Real>
struct add_choices {
  routing_table table;
  const Real* terms;
  Real* sums;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    const Real* first = terms + row * table.top_k * table.width;
    team.each(table.width, [&](size_t i) {
      const float other = table.top_k > 1 ? float(first[table.width + i]) : 0.0F;
      sums[row * table.width + i] = Real(float(first[i]) + other);
    });
  }
};

/// For each sequence and expert: adds the gradient of Switch Transformer's loss, which is an
/// expert's probability times its share of the choices. Shares within a sequence do not depend on
/// the ranks.
struct balance_loads {
  routing_table table;
  size_t length;
  float weight;
  float* dprobabilities;

  STINT_HOST_DEVICE void operator()(auto team, size_t index) const {
    const auto first = index / table.experts * length;
    const auto expert = index % table.experts;
    const auto count = length * table.top_k;
    const std::int32_t* choices = table.choices + first * table.top_k;
    const float load =
        team.sum(count, [&](size_t i) { return size_t(choices[i]) == expert ? 1.0F : 0.0F; });
    const float slope = weight * float(table.experts) * load / float(count);
    team.each(length,
              [&](size_t row) { dprobabilities[(first + row) * table.experts + expert] += slope; });
  }
};

template <class Real>
struct router_backward {
  routing_table table;
  const float* dprobabilities;
  Real* dscores;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    const auto at = row * table.experts;
    const float* p = table.probabilities + at;
    const float* dp = dprobabilities + at;
    const float expected = team.sum(table.experts, [&](size_t i) { return p[i] * dp[i]; });
    team.each(table.experts, [&](size_t i) { dscores[at + i] = Real(p[i] * (dp[i] - expected)); });
  }
};

}  // namespace gpt::kernels
