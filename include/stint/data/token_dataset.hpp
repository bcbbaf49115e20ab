#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/box.hpp>
#include <stint/core/config.hpp>
#include <stint/data/options.hpp>
#include <stint/store/store.hpp>

namespace stint {
namespace detail {
class read_pool;
class sample_index;
struct batch_in_flight;
}  // namespace detail

/// One row of `context` tokens for each sample. A target is the token after its input.
struct token_batch {
  std::vector<std::uint64_t> samples{};
  std::vector<std::int32_t> inputs{};
  std::vector<std::int32_t> targets{};
  /// Each row's source, as the index of its key among those of the data set.
  std::vector<std::size_t> sources{};
  /// Where each row and each document begins in `inputs`, and then the end of `inputs`. That is the
  /// `cu_seqlens` of attention kernels. It is empty unless the options ask for `documents`.
  std::vector<std::int32_t> document_starts{};
};

/// Cuts token files into numbered samples for a `data_loader`: windows of `context + 1` tokens,
/// each within one file. It holds no tokens. Copies share their threads. Any thread may call.
class token_dataset {
 public:
  /// A key's last part may have `*` and `?`, whose matches come in name order. Each key is one
  /// source of a `mixture`. Throws `config_error`, which names the bad files, or `storage_error`.
  STINT_INLINE token_dataset(const any_store& from, const std::vector<std::string>& keys,
                             const dataset_options& options);

  std::uint64_t samples() const { return first_samples_.back(); }
  STINT_INLINE std::int64_t context() const;

  /// A range of the samples, numbered from 0 again, as for holding some out for validation.
  STINT_INLINE token_dataset subset(flat_range part) const;

  /// The same part of every source, by fractions of its samples, such as from 0 to 0.99.
  STINT_INLINE token_dataset split(double from, double to) const;

  /// For a job's `fingerprint`. It depends on each file's length and first 4 KiB, on their order
  /// and on how they are cut into samples, but not on their names or their store.
  STINT_INLINE std::string identity() const;

  /// Blocks until those samples are read. Throws `storage_error` if the store fails or stalls, and
  /// `damage_error` if a file has shrunk, has gone, or holds a token outside the vocabulary.
  token_batch read(std::vector<std::uint64_t> wanted) const {
    return finish(*begin(std::move(wanted)));
  }

 private:
  friend class data_loader;

  /// `identity`, and a hash of the files, or of excerpts from all over them if they are large.
  STINT_INLINE std::string identity_with_excerpts() const;

  /// Each source keeps that range of its samples here.
  STINT_INLINE token_dataset narrowed(const std::vector<flat_range>& kept) const;

  /// Starts to read a batch. Dropping the result cancels the reads that have not begun.
  STINT_INLINE std::shared_ptr<detail::batch_in_flight> begin(
      std::vector<std::uint64_t> wanted) const;
  STINT_INLINE bool has_failed(const detail::batch_in_flight& batch) const;
  STINT_INLINE token_batch finish(detail::batch_in_flight& batch) const;

  std::shared_ptr<detail::read_pool> readers_;
  std::shared_ptr<const detail::sample_index> shards_;
  std::vector<std::uint64_t> first_samples_{0};  ///< Of each source, and then the total.
  std::vector<std::uint64_t> first_in_shards_;   ///< The same samples' numbers in `shards_`.
};

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/data/token_dataset.ipp>
#endif
