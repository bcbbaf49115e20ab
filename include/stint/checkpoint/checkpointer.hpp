#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <utility>

#include <stint/checkpoint/detail/load/loader.hpp>
#include <stint/checkpoint/detail/save/saver.hpp>
#include <stint/checkpoint/options.hpp>

namespace stint {

template <device Device>
class checkpointer;

/// A copy of the state that is under way. Leave the state alone until `wait` or the destructor has
/// returned. Keep it to overlap the copy with the next step; discard it to wait at once.
class pending_copy {
 public:
  void wait() { source_.reset(); }

 private:
  template <device>
  friend class checkpointer;

  explicit pending_copy(detail::saver& source) : source_{&source} {}

  struct await {
    void operator()(detail::saver* source) const noexcept { source->await_copy(); }
  };

  std::unique_ptr<detail::saver, await> source_;
};

/// Checkpoints for a loop that does not use `job`. Every rank has one on the same store; they need
/// no communicator. It must outlive its pending copies, and be used by one thread at a time.
template <device Device>
class checkpointer {
 public:
  explicit checkpointer(const any_store& run, const checkpointer_options& options = {},
                        const Device& where = Device{})
      : copier_{std::make_shared<detail::device_copier<Device>>(where)},
        loading_{.run = run,
                 .device = copier_.get(),
                 .exchange = {},
                 .on_event = options.on_event,
                 .identity = options.fingerprint,
                 .allowed = {.fingerprint = options.allow_change}},
        saver_{loading_.run, copier_, {options}} {}

  checkpointer(const checkpointer&) = delete;
  checkpointer& operator=(const checkpointer&) = delete;

  /// Waits for the last save. It can only print a failure, which `flush` would have thrown.
  ~checkpointer() try { flush(); } catch (const std::exception& problem) {
    std::fprintf(stderr, "error: the last checkpoint was not saved: %s\n", problem.what());
    return;
  }

  /// Allocates the staging area now, which takes seconds if it is large, not in the first save.
  /// Throws `config_error` for a store in which no save could work.
  void reserve(const state& whole, const mesh& ranks) {
    loading_.run.require_writable();
    saver_.prepare(detail::state_access::of(whole), ranks);
    saver_.flush();
  }

  /// Saves the state as it is once `stream` gets to this point, after waiting for the previous
  /// save to be written. Names are never reused, so take `at.generation` from `next_generation`.
  pending_copy save(state& whole, const mesh& ranks, version at, typename Device::stream& stream) {
    auto& contents = detail::state_access::of(whole);
    saver_.flush();
    contents.remember_small_values();
    copier_->follow(stream);
    saver_.save(contents, ranks, at);
    return pending_copy{saver_};
  }

  /// Waits for this rank's shards. A checkpoint is durable once all ranks have flushed it. This,
  /// or the next `save`, throws if they could not be written.
  void flush() { saver_.flush(); }

  /// Loads the tensors of `whole` from the newest sound checkpoint, whatever layout wrote it.
  /// With an `exchange`, all ranks fall back if one finds damage. Without one, a rank that holds
  /// only a part of the state throws `damage_error`, since the others would not follow it.
  std::optional<version> restore(state& whole, text_exchange exchange = {}) {
    auto& contents = detail::state_access::of(whole);
    saver_.await_copy();
    auto context = loading_;
    context.exchange = std::move(exchange);
    const auto at = detail::load_newest(contents, context);
    if (at) contents.recall_small_values();
    return at;
  }

 private:
  std::shared_ptr<detail::device_copier<Device>> copier_;
  detail::load_context loading_;
  detail::saver saver_;
};

}  // namespace stint
