#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>

#include <stint/core/config.hpp>

// All of the model's arithmetic but its matrix products. The same functions run on the CPU and on a
// GPU. They compute in fp32, and `Real` is the type in which products take their operands.
//
// A kernel is called for each element, or for each row with the *team* that shares it: one thread's
// vector lanes, or a warp. A team has `each`, `sum` and `largest` over the columns, and always
// deals a column to the same member.
namespace gpt::kernels {

using std::size_t;

/// Good to about 2e-7, and unlike `std::exp` it vectorises.
STINT_HOST_DEVICE inline float exponential(float x) {
  const float clamped = x < -80.0F ? -80.0F : (x > 80.0F ? 80.0F : x);  // NOLINT: no std::clamp
  const float doublings = std::nearbyint(clamped * std::numbers::log2e_v<float>);
  const float r = clamped - doublings * std::numbers::ln2_v<float>;
  const float series =
      1 + r * (1 + r * (1.0F / 2 + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r / 720)))));
  const auto exponent = static_cast<std::uint32_t>(static_cast<int>(doublings) + 127);
  return series * std::bit_cast<float>(exponent << 23U);
}

/// Fused wherever the processor can, which leaves the compiler no choice that it could make
/// differently in a vectorised loop and in its remainder.
STINT_HOST_DEVICE inline float multiply_add(float a, float b, float c) {
#if defined(FP_FAST_FMAF) || defined(__FMA__) || defined(__CUDA_ARCH__)
  return std::fma(a, b, c);
#else
  return a * b + c;
#endif
}

template <class T>
struct clear {
  T* x;
  STINT_HOST_DEVICE void operator()(size_t i) const { x[i] = 0; }
};

template <class Real>
struct narrow {
  const float* from;
  Real* to;
  STINT_HOST_DEVICE void operator()(size_t i) const { to[i] = Real(from[i]); }
};

struct add {
  const float* from;
  float* to;
  STINT_HOST_DEVICE void operator()(size_t i) const { to[i] += from[i]; }
};

// Terms of sums.

template <class T>
struct element {
  const T* x;
  STINT_HOST_DEVICE float operator()(size_t i) const { return float(x[i]); }
};

template <class T>
struct product {
  const T* x;
  const T* y;
  STINT_HOST_DEVICE float operator()(size_t i) const { return float(x[i]) * float(y[i]); }
};

/// The first half of a long sum: one part for each row.
template <class Term>
struct partial_sums {
  static constexpr size_t width = 1024;
  Term term;
  size_t count;
  double* parts;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    const auto first = row * width;
    const auto columns = count - first < width ? count - first : width;
    const float sum = team.sum(columns, [&](size_t i) { return term(first + i); });
    team.each(1, [&](size_t /*only*/) { parts[row] = sum; });
  }
};

struct add_parts {
  const double* parts;
  size_t count;
  double* total;

  STINT_HOST_DEVICE void operator()(auto team, size_t /*only*/) const {
    const double sum = team.sum(count, [&](size_t i) { return parts[i]; });
    team.each(1, [&](size_t /*only*/) { *total += sum; });
  }
};

// Layers.

template <class Real>
struct embed {
  const std::int32_t* text;
  const Real* tokens;
  const Real* positions;
  size_t width;
  size_t length;
  float* x;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    const Real* token = tokens + size_t(text[row]) * width;
    const Real* position = positions + row % length * width;
    team.each(width, [&](size_t i) { x[row * width + i] = float(token[i]) + float(position[i]); });
  }
};

/// Adds to each token's gradient the rows of `dx` at which the token occurs, in their order, so
/// that no sum depends on the order of threads. A team takes one strip of a token's columns, since
/// a common token has a tenth of all rows.
struct embed_backward {
  static constexpr size_t strip = 32;
  const std::int32_t* rows;   ///< Grouped by token.
  const std::int32_t* first;  ///< Where each token's group begins, and then where the last ends.
  const float* dx;
  size_t width;
  float* dtokens;

  STINT_HOST_DEVICE size_t strips() const { return (width - 1) / strip + 1; }

  STINT_HOST_DEVICE void operator()(auto team, size_t index) const {
    const auto token = index / strips();
    const auto left = index % strips() * strip;
    const auto begin = first[token];
    const auto end = first[token + 1];
    if (begin == end) return;
    team.each(width - left < strip ? width - left : strip, [&](size_t i) {
      float sum = dtokens[token * width + left + i];
      for (auto at = begin; at < end; ++at) sum += dx[size_t(rows[at]) * width + left + i];
      dtokens[token * width + left + i] = sum;
    });
  }
};

template <class Real, class T, bool Adds>
struct put_bias {
  const Real* bias;
  size_t width;
  T* y;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    T* out = y + row * width;
    team.each(width, [&](size_t i) {
      out[i] = T(Adds ? float(out[i]) + float(bias[i]) : float(bias[i]));
    });
  }
};

template <class Real>
struct normalise {
  const float* x;
  const Real* gain;
  const Real* bias;
  size_t width;
  Real* unit;
  float* inverse_deviation;
  Real* y;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    const auto at = row * width;
    const float centre = team.sum(width, [&](size_t i) { return x[at + i]; }) / float(width);
    const float squares =
        team.sum(width, [&](size_t i) { return (x[at + i] - centre) * (x[at + i] - centre); });
    const float scale = 1 / std::sqrt(squares / float(width) + 1e-5F);
    team.each(1, [&](size_t /*only*/) { inverse_deviation[row] = scale; });
    team.each(width, [&](size_t i) {
      const float value = (x[at + i] - centre) * scale;
      unit[at + i] = Real(value);
      y[at + i] = Real(value * float(gain[i]) + float(bias[i]));
    });
  }
};

/// Adds to the gradient of the residual stream, and copies that for the products that follow.
template <class Real>
struct normalise_backward {
  const Real* dy;
  const Real* unit;
  const float* inverse_deviation;
  const Real* gain;
  size_t width;
  float* dx;
  Real* dx_operand;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    const auto at = row * width;
    const auto dunit = [&](size_t i) { return float(dy[at + i]) * float(gain[i]); };
    const float shift = team.sum(width, dunit) / float(width);
    const float stretch =
        team.sum(width, [&](size_t i) { return dunit(i) * float(unit[at + i]); }) / float(width);
    const float scale = inverse_deviation[row];
    team.each(width, [&](size_t i) {
      const float sum = dx[at + i] + (dunit(i) - shift - float(unit[at + i]) * stretch) * scale;
      dx[at + i] = sum;
      dx_operand[at + i] = Real(sum);
    });
  }
};

/// The tanh approximation, in place. (1 + tanh u) / 2 is the logistic function of 2u.
template <class Real>
struct gelu {
  Real* x;
  Real* slope;

  STINT_HOST_DEVICE void operator()(size_t i) const {
    constexpr float linear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
    constexpr float cubic = 0.044715F * linear;
    const auto v = float(x[i]);
    const float gate = 1 / (1 + exponential(-v * (linear + cubic * v * v)));
    slope[i] = Real(gate + v * gate * (1 - gate) * (linear + 3 * cubic * v * v));
    x[i] = Real(v * gate);
  }
};

template <class Real>
struct gelu_backward {
  const Real* slope;
  Real* dy;
  STINT_HOST_DEVICE void operator()(size_t i) const {
    dy[i] = Real(float(dy[i]) * float(slope[i]));
  }
};

/// The columns of a row of attention that are worth reading: those that are not in the future,
/// rounded up to whole vectors. The others' probabilities and gradients are 0.
STINT_HOST_DEVICE inline size_t visible_columns(size_t row, size_t length) {
  constexpr size_t vectors = 64;
  const auto whole = (row % length / vectors + 1) * vectors;
  return whole < length ? whole : length;
}

template <class Real>
struct causal_softmax {
  float* scores;
  size_t length;
  Real* probabilities;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    float* score = scores + row * length;
    Real* p = probabilities + row * length;
    const auto last = static_cast<int>(row % length);
    const auto visible = visible_columns(row, length);
    const float largest = team.largest(visible, [&](size_t i) {
      const float value = score[i];
      return static_cast<int>(i) <= last ? value : -1e30F;
    });
    const float scale = 1 / team.sum(visible, [&](size_t i) {
      const float value = exponential(score[i] - largest);
      return score[i] = static_cast<int>(i) <= last ? value : 0;
    });
    team.each(visible, [&](size_t i) { p[i] = Real(score[i] * scale); });
    team.each(length - visible, [&](size_t i) { p[visible + i] = Real(0.0F); });
  }
};

template <class Real>
struct softmax_backward {
  const Real* probabilities;
  const float* dprobabilities;
  size_t length;
  Real* dscores;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    const Real* p = probabilities + row * length;
    const float* dp = dprobabilities + row * length;
    Real* ds = dscores + row * length;
    const auto visible = visible_columns(row, length);
    const float expected = team.sum(visible, [&](size_t i) { return float(p[i]) * dp[i]; });
    team.each(visible, [&](size_t i) { ds[i] = Real(float(p[i]) * (dp[i] - expected)); });
    team.each(length - visible, [&](size_t i) { ds[visible + i] = Real(0.0F); });
  }
};

/// Each row's loss, and `scale` times its gradient.
template <class Real>
struct cross_entropy {
  const float* logits;
  const std::int32_t* targets;
  size_t width;
  float scale;
  float* losses;
  Real* dlogits;

  STINT_HOST_DEVICE void operator()(auto team, size_t row) const {
    const float* logit = logits + row * width;
    const int target = targets[row];
    const float largest = team.largest(width, [&](size_t i) { return logit[i]; });
    const auto weight = [&](size_t i) { return exponential(logit[i] - largest); };
    const float sum = team.sum(width, weight);
    team.each(1, [&](size_t /*only*/) { losses[row] = std::log(sum) + (largest - logit[target]); });
    team.each(width, [&](size_t i) {
      const float wanted = static_cast<int>(i) == target ? 1.0F : 0.0F;
      dlogits[row * width + i] = Real((weight(i) / sum - wanted) * scale);
    });
  }
};

/// The rates have the corrections for bias folded in.
struct adamw_rates {
  float beta_1, beta_2, clip, stride, unbias, shrink;
};

/// An element's result does not depend on where in a call it comes, since sharding moves that.
struct adamw_step {
  adamw_rates rates;
  const float* gradient;
  float* m;
  float* v;
  float* value;

  STINT_HOST_DEVICE void operator()(size_t i) const {
    // Vanishing gradients would fill the moments with subnormal numbers, which are slow.
    const float g = multiply_add(gradient[i], rates.clip, 1e-18F);
    const float first = m[i] = multiply_add(rates.beta_1, m[i], (1 - rates.beta_1) * g);
    const float second = v[i] = multiply_add(rates.beta_2, v[i], (1 - rates.beta_2) * g * g);
    const float change = rates.stride * first / (std::sqrt(second * rates.unbias) + 1e-8F);
    value[i] = multiply_add(value[i], rates.shrink, -change);
  }
};

}  // namespace gpt::kernels
