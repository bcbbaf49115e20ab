#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include <stint/core/detail/hash.hpp>
#include <stint/data/detail/sample_index.hpp>
#include <stint/data/detail/shard_search.hpp>
#include <stint/data/token_dataset.hpp>

namespace stint {
namespace detail {

/// A batch whose rows are being read.
struct growing_batch {
  token_batch rows;
  std::vector<std::uint64_t> in_shards;                ///< Each row's sample there.
  std::vector<std::vector<std::int32_t>> documents{};  ///< Their starts within each row.
};

struct batch_in_flight {
  std::shared_ptr<growing_batch> growing;
  read_pool::ticket reads;
};

inline dataset_options checked_dataset_options(dataset_options options) {
  const auto require = [](bool holds, const char* name, auto value, const char* rule) {
    if (holds) return;
    throw config_error{fmt::format("a data set's {} is {}; it must be {}", name, value, rule)};
  };
  const auto& [context, stride, format, vocabulary, threads, timeout, documents, token] = options;
  require(context > 0, "context", context, "at least 1");
  require(stride >= 0, "stride", stride, "at least 1, or 0 for the context");
  require(vocabulary > 0, "vocabulary", vocabulary, "at least 1");
  require(threads > 0, "number of threads", threads, "at least 1");
  require(timeout > seconds{0} && timeout < seconds{1e9}, "timeout", timeout.count(),
          "a positive, finite number of seconds");
  const bool needs_token =
      documents == document_marks::end_token || documents == document_marks::start_token;
  require(!needs_token || (token >= 0 && token < vocabulary), "document_token", token,
          "in the vocabulary");
  require(needs_token || token == -1, "document_token", token,
          "left out, unless `documents` is end_token or start_token");
  if (stride == 0) options.stride = context;
  return options;
}

}  // namespace detail

token_dataset::token_dataset(const any_store& from, const std::vector<std::string>& keys,
                             const dataset_options& options) {
  const auto setup = detail::checked_dataset_options(options);
  readers_ = std::make_shared<detail::read_pool>(setup.threads, setup.timeout);
  const auto found = detail::expand_patterns(from, keys, *readers_);
  shards_ = std::make_shared<detail::sample_index>(
      from, detail::open_token_files(from, found.keys, setup, *readers_), setup);
  for (const auto end : found.ends) first_samples_.push_back(shards_->first_sample_of(end));
  first_in_shards_.assign(first_samples_.begin(), first_samples_.end() - 1);
}

std::int64_t token_dataset::context() const { return shards_->context(); }

token_dataset token_dataset::subset(flat_range part) const {
  if (part.begin < 0 || part.end <= part.begin || std::cmp_greater(part.end, samples())) {
    throw config_error{fmt::format("[{}, {}) is empty, or is not within a data set's {} samples",
                                   part.begin, part.end, samples())};
  }
  std::vector<flat_range> kept;
  for (std::size_t source = 0; source < first_in_shards_.size(); ++source) {
    const auto first = static_cast<std::int64_t>(first_samples_[source]);
    const auto end = static_cast<std::int64_t>(first_samples_[source + 1]);
    kept.push_back(
        {std::clamp(part.begin, first, end) - first, std::clamp(part.end, first, end) - first});
  }
  return narrowed(kept);
}

token_dataset token_dataset::split(double from, double to) const {
  const auto refusal = [&] {
    return config_error{fmt::format(
        "the part from {} to {} of each source is empty, or is not within 0 to 1", from, to)};
  };
  const bool is_within = from >= 0 && from < to && to <= 1;
  if (!is_within) throw refusal();
  std::vector<flat_range> kept;
  for (std::size_t source = 0; source < first_in_shards_.size(); ++source) {
    const auto count = static_cast<double>(first_samples_[source + 1] - first_samples_[source]);
    kept.push_back({std::llround(from * count), std::llround(to * count)});
  }
  auto result = narrowed(kept);
  if (result.samples() == 0) throw refusal();
  return result;
}

token_dataset token_dataset::narrowed(const std::vector<flat_range>& kept) const {
  auto result = *this;
  for (std::size_t source = 0; const auto& [begin, end] : kept) {
    result.first_in_shards_[source] += static_cast<std::uint64_t>(begin);
    result.first_samples_[source + 1] = result.first_samples_[source] + std::uint64_t(end - begin);
    ++source;
  }
  return result;
}

std::string token_dataset::identity() const {
  std::vector<std::uint64_t> bounds;  // Of each run of the shards' samples that is kept.
  for (std::size_t source = 0; source < first_in_shards_.size(); ++source) {
    const auto first = first_in_shards_[source];
    const auto count = first_samples_[source + 1] - first_samples_[source];
    if (count == 0) continue;
    if (bounds.empty() || bounds.back() != first) bounds.insert(bounds.end(), {first, first});
    bounds.back() += count;
  }
  const auto gaps =
      fmt::format(" with gaps of hash {:016x}", detail::hash_of(std::as_bytes(std::span{bounds})));
  return fmt::format("samples {} to {}{} of {}", bounds.front(), bounds.back(),
                     bounds.size() > 2 ? gaps : "", shards_->identity());
}

std::string token_dataset::identity_with_excerpts() const {
  const auto excerpts = shards_->choose_excerpts();
  const auto hashes = std::make_shared<std::vector<std::uint64_t>>(excerpts.size());
  readers_->await(readers_->start(
      excerpts.size(),
      [shards = shards_, excerpts, hashes](std::size_t i) {
        (*hashes)[i] = detail::hash_of(shards->read(excerpts[i]));
      },
      [shards = shards_, excerpts](std::size_t i) { return shards->path_of(excerpts[i]); }));
  return fmt::format("{}, excerpts with hash {:016x}", identity(),
                     detail::hash_of(std::as_bytes(std::span{*hashes})));
}

std::shared_ptr<detail::batch_in_flight> token_dataset::begin(
    std::vector<std::uint64_t> wanted) const {
  const auto count = wanted.size();
  const auto width = static_cast<std::size_t>(context());
  if (shards_->marks_documents() && count * width > INT32_MAX)
    throw config_error{"a batch with document starts must have fewer than 2^31 tokens"};
  const auto batch = std::make_shared<detail::growing_batch>();
  for (const auto sample : wanted) {
    if (sample >= samples())
      throw config_error{fmt::format("there is no sample {} among {}", sample, samples())};
    const auto after = std::ranges::upper_bound(first_samples_, sample);
    const auto source = static_cast<std::size_t>(after - first_samples_.begin()) - 1;
    batch->rows.sources.push_back(source);
    batch->in_shards.push_back(first_in_shards_[source] + sample - first_samples_[source]);
  }
  batch->rows.samples = std::move(wanted);
  batch->rows.inputs.resize(count * width);
  batch->rows.targets.resize(count * width);
  batch->documents.resize(count);
  auto reads = readers_->start(
      count,
      [shards = shards_, batch, width](std::size_t row) {
        batch->documents[row] =
            shards->read(batch->in_shards[row], &batch->rows.inputs[row * width],
                         &batch->rows.targets[row * width]);
      },
      [shards = shards_, batch](std::size_t row) {
        return shards->path_of(batch->in_shards[row]);
      });
  return std::make_shared<detail::batch_in_flight>(
      detail::batch_in_flight{batch, std::move(reads)});
}

bool token_dataset::has_failed(const detail::batch_in_flight& batch) const {
  return readers_->has_failed(batch.reads);
}

token_batch token_dataset::finish(detail::batch_in_flight& batch) const {
  readers_->await(batch.reads);
  auto rows = std::move(batch.growing->rows);
  if (!shards_->marks_documents()) return rows;
  rows.document_starts.push_back(0);
  for (const auto& within_row : batch.growing->documents) {
    const auto row_start = rows.document_starts.back();
    for (const auto each : within_row) rows.document_starts.push_back(row_start + each);
    rows.document_starts.push_back(row_start + static_cast<std::int32_t>(context()));
  }
  return rows;
}

}  // namespace stint
