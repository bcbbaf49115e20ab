#pragma once

#include <cstddef>
#include <functional>

#include <stint/core/detail/thread_pool.hpp>

namespace stint::detail {

using numbered_task = std::function<void(std::size_t number)>;

/// Runs `count` store requests, `width` at a time, each after the calling thread has run `prepare`
/// for it. It returns, or throws the earliest task's failure, only when no task is running.
inline void in_parallel(std::size_t count, std::size_t width, const numbered_task& task,
                        const numbered_task& prepare = {}) {
  if (count == 1 && !prepare) return task(0);
  thread_pool workers{"stint-store", width, task};
  std::size_t released = 0;
  for (; released < count; ++released) {
    if (prepare) prepare(released);
    if (!workers.release()) break;
  }
  for (std::size_t number = 0; number < released; ++number) workers.await(number);
}

}  // namespace stint::detail
