#include <fmt/core.h>

#include <stint/core/detail/hash.hpp>
#include <stint/data/detail/sample_index.hpp>
#include <stint/data/detail/shard_search.hpp>
#include <stint/data/token_dataset.hpp>

namespace stint {
namespace detail {

struct batch_in_flight {
  std::shared_ptr<token_batch> rows;
  read_pool::ticket reads;
};

inline dataset_options checked_dataset_options(dataset_options options) {
  const auto require = [](bool holds, const char* name, auto value, const char* rule) {
    if (holds) return;
    throw config_error{fmt::format("a data set's {} is {}; it must be {}", name, value, rule)};
  };
  const auto& [context, stride, format, vocabulary, threads, timeout] = options;
  require(context > 0, "context", context, "at least 1");
  require(stride >= 0, "stride", stride, "at least 1, or 0 for the context");
  require(vocabulary > 0, "vocabulary", vocabulary, "at least 1");
  require(threads > 0, "number of threads", threads, "at least 1");
  require(timeout > seconds{0} && timeout < seconds{1e9}, "timeout", timeout.count(),
          "a positive, finite number of seconds");
  if (stride == 0) options.stride = context;
  return options;
}

}  // namespace detail

token_dataset::token_dataset(const any_store& from, const std::vector<std::string>& keys,
                             const dataset_options& options) {
  const auto setup = detail::checked_dataset_options(options);
  readers_ = std::make_shared<detail::read_pool>(setup.threads, setup.timeout);
  auto files = detail::open_token_files(from, detail::expand_patterns(from, keys, *readers_),
                                        setup.format, *readers_);
  shards_ = std::make_shared<detail::sample_index>(from, std::move(files), setup);
  range_ = {0, static_cast<std::int64_t>(shards_->samples())};
}

std::int64_t token_dataset::context() const { return shards_->context(); }

token_dataset token_dataset::subset(flat_range part) const {
  if (part.begin < 0 || part.end <= part.begin || part.end > range_.end - range_.begin) {
    throw config_error{fmt::format("[{}, {}) is empty, or is not within a data set's {} samples",
                                   part.begin, part.end, samples())};
  }
  auto result = *this;
  result.range_ = {range_.begin + part.begin, range_.begin + part.end};
  return result;
}

std::string token_dataset::identity() const {
  return fmt::format("samples {} to {} of {}", range_.begin, range_.end, shards_->identity());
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
  for (const auto sample : wanted) {
    if (sample < samples()) continue;
    throw config_error{fmt::format("there is no sample {} among {}", sample, samples())};
  }
  const auto count = wanted.size();
  const auto width = static_cast<std::size_t>(context());
  const auto rows = std::make_shared<token_batch>(token_batch{std::move(wanted)});
  rows->inputs.resize(count * width);
  rows->targets.resize(count * width);
  const auto first = static_cast<std::uint64_t>(range_.begin);
  auto reads = readers_->start(
      count,
      [shards = shards_, rows, first, width](std::size_t row) {
        shards->read(first + rows->samples[row], &rows->inputs[row * width],
                     &rows->targets[row * width]);
      },
      [shards = shards_, rows, first](std::size_t row) {
        return shards->path_of(first + rows->samples[row]);
      });
  return std::make_shared<detail::batch_in_flight>(detail::batch_in_flight{rows, std::move(reads)});
}

bool token_dataset::has_failed(const detail::batch_in_flight& batch) const {
  return readers_->has_failed(batch.reads);
}

token_batch token_dataset::finish(detail::batch_in_flight& batch) const {
  readers_->await(batch.reads);
  return std::move(*batch.rows);
}

}  // namespace stint
