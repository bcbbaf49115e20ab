#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/environment.hpp>
#include <stint/elastic/detail/event_dispatcher.hpp>
#include <stint/elastic/detail/watchdog/dump_files.hpp>
#include <stint/elastic/detail/watchdog/stacks.hpp>

namespace stint::detail {

/// Makes a dump of what this process is doing, when an operator asks and when the job hangs. Any
/// thread may call.
class hang_dumper {
 public:
  /// Fills in what only a generation knows.
  using describer = std::function<void(rank_dump&)>;

  hang_dumper(any_store run, std::shared_ptr<event_dispatcher> events, std::string host,
              bool takes_stacks)
      : run_{std::move(run)},
        events_{std::move(events)},
        host_{std::move(host)},
        takes_stacks_{takes_stacks},
        error_file_{
            environment::of_process().text("STINT_STDERR_TAIL").value_or("/proc/self/fd/2")} {}

  /// The training thread calls it.
  void follow(const local_view& place, describer source) {
    const std::scoped_lock lock{mutex_};
    followed_ = place;
    source_ = std::move(source);
    training_thread_ = ::gettid();
  }

  /// A generation can be destroyed after its successor has begun.
  void forget(std::int64_t generation) {
    const std::scoped_lock lock{mutex_};
    if (generation == followed_.generation) source_ = nullptr;
  }

  rank_dump look() {
    rank_dump dump{0, host_, ::getpid(), -1, "waiting for a generation"};
    if (const std::scoped_lock lock{mutex_}; source_) source_(dump);
    if (takes_stacks_ && training_thread_ != 0)
      dump.threads = stack_collector::take_all(training_thread_);
    dump.standard_error = end_of_standard_error();
    return dump;
  }

  /// Looks before a stall is declared, since its aborts scatter the ranks that were waiting.
  void suspect(bool is_overdue) {
    auto dump = is_overdue ? std::optional{look()} : std::nullopt;
    const std::scoped_lock lock{mutex_};
    suspicion_ = std::move(dump);
  }

  /// At a generation's end. It saves a dump if there was a stall or had seemed to be one.
  void conclude(const local_view& place, bool is_stall) {
    const std::scoped_lock once{conclusion_mutex_};
    if (place.generation <= concluded_) return;
    concluded_ = place.generation;
    std::optional<rank_dump> dump;
    {
      const std::scoped_lock lock{mutex_};
      dump.swap(suspicion_);
    }
    if (!dump && !is_stall) return;
    writer_.post([folder = dump_folder{run_, place.generation, "hang"},
                  mine = dump ? *dump : look(), events = events_, place] {
      try {
        folder.write(mine);
        if (place.is_coordinator()) events->record(gather(folder, place));
      } catch (const error& problem) {
        events->record({"warning", place.generation, {{"cause", std::string{problem.what()}}}});
      }
    });
  }

  /// Before the process exits.
  void flush() {
    std::unique_lock lock{mutex_};
    const auto place = followed_;
    lock.unlock();
    conclude(place, false);
    const std::scoped_lock once{conclusion_mutex_};
    writer_.drain(2 * wait_for_others);
  }

 private:
  static constexpr seconds wait_for_others{2};

  static event gather(const dump_folder& folder, const local_view& place) {
    const auto deadline = deadline_after(wait_for_others);
    while (std::cmp_less(folder.count(), place.size) && clock::now() < deadline) {
      std::this_thread::sleep_for(seconds{0.02});
    }
    std::vector<rank_dump> all;
    all.reserve(static_cast<std::size_t>(place.size));
    for (int rank = 0; rank < place.size; ++rank) all.push_back(folder.read(rank));
    return {
        "dump", place.generation, {{"path", folder.path()}, {"summary", folder.summarise(all)}}};
  }

  /// Nothing if it goes to a pipe or a terminal, unless the launcher keeps its end.
  std::string end_of_standard_error() const {
    constexpr off_t most = 4096;
    struct stat status{};
    if (::stat(error_file_.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
    std::ifstream file{error_file_};
    std::string text(most, '\0');
    file.seekg(std::max<off_t>(0, status.st_size - most)).read(text.data(), most);
    text.resize(static_cast<std::size_t>(file.gcount()));
    return text;
  }

  any_store run_;
  std::shared_ptr<event_dispatcher> events_;
  std::string host_;
  bool takes_stacks_;
  std::string error_file_;
  std::atomic<int> training_thread_ = 0;

  std::mutex mutex_;
  local_view followed_;
  describer source_;
  std::optional<rank_dump> suspicion_;

  std::mutex conclusion_mutex_;
  std::int64_t concluded_ = 0;
  serial_executor writer_{"stint-dump", 2 * wait_for_others};
};

}  // namespace stint::detail
