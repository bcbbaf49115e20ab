#pragma once

#include <memory>
#include <vector>

#include <stint/checkpoint/options.hpp>
#include <stint/core/config.hpp>
#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/mesh.hpp>
#include <stint/core/state.hpp>
#include <stint/device/detail/copier.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

struct receipt;

/// How a job's writers combine their receipts without the store: see `receipt_tree`.
class receipt_route {
 public:
  virtual ~receipt_route() = default;

  enum class outcome : std::uint8_t {
    passed_on,  ///< A later writer will get all receipts.
    has_all,    ///< The receipt is now that of all writers.
    unknown     ///< It may have been lost, so the store has to tell.
  };

  virtual outcome submit(receipt& mine) = 0;
};

/// A checkpointer's options, and those that only a job sets.
struct saver_options : checkpointer_options {
  /// Whether a later generation exists. If so, a save of this generation deletes nothing.
  std::function<bool(std::int64_t generation)> superseded{};
  /// Recorded in each manifest, so that a job can log how its settings have changed.
  stint::fingerprint live_fingerprint{};
  std::shared_ptr<receipt_route> route{};
};

/// Saves this rank's share of a checkpoint, for a job or a `checkpointer`. It copies the share into
/// a staging area and writes it from there, both in the background. One thread uses it at a time.
class saver {
 public:
  STINT_INLINE saver(any_store run, std::shared_ptr<copier> device, saver_options options);

  /// Has the staging area allocated and touched before a save needs it.
  STINT_INLINE void prepare(const state_contents& whole, const mesh& ranks);

  /// Waits first if it is `busy`. The state is read-only until `await_copy` returns. If not all
  /// ranks take part, `writers` are those that do.
  STINT_INLINE void save(const state_contents& whole, const mesh& ranks, version at,
                         const std::vector<int>& writers = {});

  STINT_INLINE void await_copy() noexcept;

  /// For one rank, once none is writing: completes the last save if a fault has kept its writers
  /// from that. It is `busy` meanwhile.
  STINT_INLINE void complete_last();

  /// From now on, retention also leaves the newest checkpoint that is not beyond that step.
  STINT_INLINE void keep_one_through(std::int64_t step);

  /// For a job that is about to be killed: from now on no save reads its shards back, and so none
  /// deletes an older checkpoint.
  STINT_INLINE void make_urgent();

  /// Whether the staging area is still being written out.
  STINT_INLINE bool busy() const;

  /// The version of the last save that was begun.
  version newest() const { return newest_; }

  /// Whether the last save has ended in a failure that `flush` has not thrown.
  STINT_INLINE bool has_failed() const;

  /// Throws that failure if every later save would have it too.
  STINT_INLINE void throw_if_state_is_misused() const;

  /// Waits for this rank's writes, up to the timeout.
  STINT_INLINE void drain() const;

  /// Like `drain`, but also throws the last save's failure.
  STINT_INLINE void flush();

 private:
  class pipeline;

  std::shared_ptr<pipeline> pipeline_;
  version newest_;
  serial_executor writer_{"stint-save"};
};

}  // namespace stint::detail

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/checkpoint/detail/save/saver.ipp>
#endif
