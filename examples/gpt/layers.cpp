#include "layers.hpp"

#include <cblas.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <ctime>
#include <numbers>

namespace gpt {
namespace {

/// A row-major matrix within a larger one.
template <class Float>
struct matrix {
  Float* data;
  std::size_t rows;
  std::size_t columns;
  std::size_t stride = columns;
  bool transposed = false;

  matrix t() const { return {data, columns, rows, stride, !transposed}; }
};

template <class Range>
auto rows_of(Range& all, std::size_t columns) {
  return matrix<std::remove_pointer_t<decltype(all.data())>>{all.data(), all.size() / columns,
                                                             columns};
}

/// c = scale * ab + keep * c
template <class A, class B>
void multiply(matrix<A> a, matrix<B> b, matrix<float> c, float scale = 1, float keep = 0) {
  const auto op = [](bool transposed) { return transposed ? CblasTrans : CblasNoTrans; };
  const auto n = [](std::size_t size) { return static_cast<blasint>(size); };
  cblas_sgemm(CblasRowMajor, op(a.transposed), op(b.transposed), n(c.rows), n(c.columns),
              n(a.columns), scale, a.data, n(a.stride), b.data, n(b.stride), keep, c.data,
              n(c.stride));
}

/// Good to about 2e-7, and unlike `std::exp` it vectorises.
inline float exponential(float x) {
  const float clamped = x < -80.0F ? -80.0F : (x > 80.0F ? 80.0F : x);  // NOLINT: no std::clamp
  const float doublings = std::nearbyint(clamped * std::numbers::log2e_v<float>);
  const float r = clamped - doublings * std::numbers::ln2_v<float>;
  const float series =
      1 + r * (1 + r * (1.0F / 2 + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r / 720)))));
  const auto exponent = static_cast<std::uint32_t>(static_cast<int>(doublings) + 127);
  return series * std::bit_cast<float>(exponent << 23U);
}

inline float dot(const float* a, const float* b, std::size_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

inline float mean(const float* x, std::size_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t i = 0; i < count; ++i) sum += x[i];
  return sum / static_cast<float>(count);
}

/// Over the first `live` of `count` elements; the rest become zero. It masks instead of stopping
/// early, so that every row is whole vectors.
inline void masked_softmax(float* row, int live, int count) {
  float largest = row[0];
#pragma omp simd reduction(max : largest)
  for (int i = 0; i < count; ++i) {
    const float value = row[i];
    largest = i < live && value > largest ? value : largest;
  }
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) {
    const float value = exponential(row[i] - largest);
    sum += row[i] = i < live ? value : 0;
  }
  const float scale = 1 / sum;
  for (int i = 0; i < count; ++i) row[i] *= scale;
}

/// Calls `visit(scores, qkv, y)` with the offsets of each head of each sequence in those buffers.
template <class Visit>
void for_each_head(const attention& layer, Visit visit) {
  const auto sequences = layer.input.size() / (3 * layer.width * layer.length);
  for (std::size_t s = 0; s < sequences; ++s) {
    for (std::size_t h = 0; h < layer.heads; ++h) {
      const auto start = s * layer.length * layer.width;
      const auto column = h * layer.width / layer.heads;
      visit((s * layer.heads + h) * layer.length * layer.length, 3 * start + column,
            start + column);
    }
  }
}

/// One head's queries (part 0), keys or values in a buffer of `parts` of those side by side.
template <class Float>
matrix<Float> head_of(const attention& layer, Float* start, std::size_t part, std::size_t parts) {
  return {start + part * layer.width, layer.length, layer.width / layer.heads, parts * layer.width};
}

float attention_scale(const attention& layer) {
  return std::sqrt(static_cast<float>(layer.heads) / static_cast<float>(layer.width));
}

}  // namespace

floats linear::forward(const_floats x) {
  const auto outputs = bias.value.size();
  const auto w = rows_of(weight.value, outputs);
  input = x;
  output.resize(x.size() / w.rows * outputs);
  for (std::size_t row = 0; row < output.size(); row += outputs) {
    std::ranges::copy(bias.value, &output[row]);
  }
  multiply(rows_of(x, w.rows), w, rows_of(output, outputs), 1, 1);
  return output;
}

void linear::backward(const_floats dy, std::vector<float>& dx) const {
  const auto outputs = bias.value.size();
  const auto w = rows_of(weight.value, outputs);
  dx.resize(input.size());
  multiply(rows_of(dy, outputs), w.t(), rows_of(dx, w.rows));
  multiply(rows_of(input, w.rows).t(), rows_of(dy, outputs), rows_of(weight.gradient, outputs));
  std::ranges::fill(bias.gradient, 0.0F);
  for (std::size_t row = 0; row < dy.size(); row += outputs) {
    add(dy.subspan(row, outputs), bias.gradient);
  }
}

const_floats layer_norm::forward(const_floats x) {
  const auto width = bias.value.size();
  normalised.resize(x.size());
  output.resize(x.size());
  inverse_deviation.resize(x.size() / width);
  for (std::size_t row = 0; row < inverse_deviation.size(); ++row) {
    const float* in = &x[row * width];
    float* unit = &normalised[row * width];
    float* out = &output[row * width];
    const float centre = mean(in, width);
    for (std::size_t i = 0; i < width; ++i) unit[i] = in[i] - centre;
    const float scale = 1 / std::sqrt(dot(unit, unit, width) / static_cast<float>(width) + 1e-5F);
    inverse_deviation[row] = scale;
#pragma omp simd
    for (std::size_t i = 0; i < width; ++i) {
      unit[i] *= scale;
      out[i] = unit[i] * weight.value[i] + bias.value[i];
    }
  }
  return output;
}

void layer_norm::backward(const_floats dy, floats dx) const {
  const auto width = bias.value.size();
  std::ranges::fill(weight.gradient, 0.0F);
  std::ranges::fill(bias.gradient, 0.0F);
  std::vector<float> dunit(width);
  for (std::size_t row = 0; row < inverse_deviation.size(); ++row) {
    const float* dout = &dy[row * width];
    const float* unit = &normalised[row * width];
    float* din = &dx[row * width];
#pragma omp simd
    for (std::size_t i = 0; i < width; ++i) {
      dunit[i] = dout[i] * weight.value[i];
      weight.gradient[i] += dout[i] * unit[i];
      bias.gradient[i] += dout[i];
    }
    const float shift = mean(dunit.data(), width);
    const float stretch = dot(dunit.data(), unit, width) / static_cast<float>(width);
    const float scale = inverse_deviation[row];
    for (std::size_t i = 0; i < width; ++i)
      din[i] += (dunit[i] - shift - unit[i] * stretch) * scale;
  }
}

const_floats gelu::forward(floats x) {
  // (1 + tanh u) / 2 is the logistic function of 2u.
  constexpr float linear_term =
      2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  constexpr float cubic_term = 0.044715F * linear_term;
  slope.resize(x.size());
  float* slopes = slope.data();
#pragma omp simd
  for (std::size_t i = 0; i < x.size(); ++i) {
    const float v = x[i];
    const float gate = 1 / (1 + exponential(-v * (linear_term + cubic_term * v * v)));
    slopes[i] = gate + v * gate * (1 - gate) * (linear_term + 3 * cubic_term * v * v);
    x[i] = v * gate;
  }
  return x;
}

void gelu::backward(floats dy) const {
  for (std::size_t i = 0; i < dy.size(); ++i) dy[i] *= slope[i];
}

const_floats attention::forward(const_floats qkv, std::size_t sequence_length) {
  input = qkv;
  length = sequence_length;
  output.resize(qkv.size() / 3);
  probabilities.resize(output.size() / width * heads * length);
  for_each_head(*this, [&](std::size_t scores_at, std::size_t qkv_at, std::size_t y_at) {
    const auto part = [&](std::size_t index) { return head_of(*this, &qkv[qkv_at], index, 3); };
    const matrix<float> p{&probabilities[scores_at], length, length};
    multiply(part(0), part(1).t(), p, attention_scale(*this));
    for (std::size_t row = 0; row < length; ++row) {
      masked_softmax(p.data + row * length, static_cast<int>(row) + 1, static_cast<int>(length));
    }
    multiply(p, part(2), head_of(*this, &output[y_at], 0, 1));
  });
  return output;
}

void attention::backward(const_floats dy, std::vector<float>& dqkv) const {
  dqkv.resize(input.size());
  std::vector<float> scratch(length * length);
  const auto dscores = rows_of(scratch, length);
  for_each_head(*this, [&](std::size_t scores_at, std::size_t qkv_at, std::size_t y_at) {
    const auto part = [&](std::size_t index) { return head_of(*this, &input[qkv_at], index, 3); };
    const auto dpart = [&](std::size_t index) { return head_of(*this, &dqkv[qkv_at], index, 3); };
    const matrix<const float> p{&probabilities[scores_at], length, length};
    const auto dout = head_of(*this, &dy[y_at], 0, 1);
    multiply(p.t(), dout, dpart(2));
    multiply(dout, part(2).t(), dscores);
    for (std::size_t row = 0; row < scratch.size(); row += length) {
      const float expected = dot(p.data + row, &scratch[row], length);
      for (auto i = row; i < row + length; ++i) scratch[i] = p.data[i] * (scratch[i] - expected);
    }
    multiply(dscores, part(1), dpart(0), attention_scale(*this));
    multiply(dscores.t(), part(0), dpart(1), attention_scale(*this));
  });
}

void embedding::forward(std::span<const std::uint8_t> text, std::size_t length,
                        std::vector<float>& x) const {
  x.resize(text.size() * width);
  for (std::size_t i = 0; i < text.size(); ++i) {
    const floats row{&x[i * width], width};
    std::ranges::copy(tokens.value.subspan(text[i] * width, width), row.begin());
    add(positions.value.subspan(i % length * width, width), row);
  }
}

void embedding::project(const_floats x, std::vector<float>& logits) {
  const auto table = rows_of(tokens.value, width);
  hidden = x;
  logits.resize(x.size() / width * table.rows);
  multiply(rows_of(x, width), table.t(), rows_of(logits, table.rows));
}

void embedding::project_backward(const_floats dlogits, std::vector<float>& dx) const {
  const auto table = rows_of(tokens.value, width);
  dx.resize(hidden.size());
  multiply(rows_of(dlogits, table.rows), table, rows_of(dx, width));
  multiply(rows_of(dlogits, table.rows).t(), rows_of(hidden, width),
           rows_of(tokens.gradient, width));
}

void embedding::backward(std::span<const std::uint8_t> text, std::size_t length,
                         const_floats dx) const {
  std::ranges::fill(positions.gradient, 0.0F);
  for (std::size_t i = 0; i < text.size(); ++i) {
    add(dx.subspan(i * width, width), tokens.gradient.subspan(text[i] * width, width));
    add(dx.subspan(i * width, width), positions.gradient.subspan(i % length * width, width));
  }
}

void add(const_floats from, floats to) {
#pragma omp simd
  for (std::size_t i = 0; i < from.size(); ++i) to[i] += from[i];
}

void softmax(floats row) {
  masked_softmax(row.data(), static_cast<int>(row.size()), static_cast<int>(row.size()));
}

double cross_entropy(floats logits, std::span<const std::uint8_t> targets, float scale) {
  const auto vocabulary = logits.size() / targets.size();
  double loss = 0;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const auto row = logits.subspan(i * vocabulary, vocabulary);
    softmax(row);
    loss -= std::log(row[targets[i]]);
    row[targets[i]] -= 1;
    for (auto& each : row) each *= scale;
  }
  return loss;
}

double measure_gemm_peak() {
  openblas_set_num_threads(1);
  constexpr std::size_t n = 512;
  const std::vector<float> a(n * n, 1.0F);
  std::vector<float> c(n * n);
  // Processor time, because other ranks may be starting up on the same core.
  const auto now = [] { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; };
  double best = 0;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const double start = now();
    multiply(rows_of(a, n), rows_of(a, n), rows_of(c, n), 1, 1);
    best = std::max(best, 2.0 * n * n * n / std::max(now() - start, 1e-6));
  }
  return best;
}

}  // namespace gpt
