#pragma once

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/random.hpp>
#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/launch/detail/crash_report.hpp>
#include <stint/metrics/event_log.hpp>
#include <stint/store/open.hpp>
#include <stint/store/wrappers.hpp>

namespace stint::detail {

/// Keeps a record of each of a launcher's processes that fails, and logs a `stint.crash` event that
/// says where. It works on a thread of its own, so that a slow store delays no replacement.
///
/// A record quotes standard error, which can hold a token or training data. So it is encrypted if
/// the run has a key, and stays on this host if the store could let others read it.
class crash_recorder {
 public:
  crash_recorder(any_store run, environment variables)
      : writer_{std::make_shared<writer>(std::move(run), std::move(variables))} {}

  /// `is_run_deleted` is asked first, on the recorder's thread.
  void record(crash_report report, std::function<bool()> is_run_deleted) {
    thread_.post([to = writer_, report = std::move(report), time = unix_time(),
                  is_run_deleted = std::move(is_run_deleted)] {
      try {
        if (!is_run_deleted()) to->write(report, time);
      } catch (const std::exception& problem) {
        to->notify(std::string{"warning: a crash could not be recorded: "} + problem.what());
      }
    });
  }

  void flush() const { thread_.drain(seconds{5}); }

  /// What the person at the terminal should be told, since the last call.
  std::vector<std::string> take_notices() { return writer_->take_notices(); }

 private:
  class writer {
   public:
    writer(any_store run, environment variables)
        : run_{std::move(run)}, variables_{std::move(variables)}, log_{run_} {}

    void write(const crash_report& report, double time) {
      event news{"stint.crash", 0, {{"pid", std::int64_t{report.pid()}}}, time};
      news.fields["host"] = configured_host_name(variables_);
      if (const auto signal = report.signal(); signal.empty()) {
        news.fields["status"] = std::int64_t{report.status()};
      } else {
        news.fields["signal"] = signal;
      }
      if (report.was_frozen()) news.fields["cause"] = "frozen";
      const auto text =
          fmt::format("{}\nUnix time: {:.3f}\n{}", printable(notice_of(news).value_or("")), time,
                      report.details());
      const bool may_log = !is_log_encrypted();
      try {
        keep(text, may_log, news);
      } catch (const error& problem) {
        notify(std::string{"warning: a crash's record could not be kept: "} + problem.what());
      }
      if (may_log) log_.record(std::move(news));
    }

    void notify(std::string notice) {
      const std::scoped_lock lock{mutex_};
      notices_.push_back(std::move(notice));
    }

    std::vector<std::string> take_notices() {
      const std::scoped_lock lock{mutex_};
      return std::exchange(notices_, {});
    }

   private:
    /// A program can encrypt its whole run directory. A plain file would then make the log
    /// unreadable.
    bool is_log_encrypted() {
      if (!is_log_encrypted_) {
        const auto names = run_.list("events");
        if (names.empty()) return !has_key() && !run_.list("stint-keys").empty();
        std::array<char, 8> start{};
        run_.read("events/" + names.back(), 0, std::as_writable_bytes(std::span{start}));
        is_log_encrypted_ = std::string_view{start.data(), start.size()} == "stintenc";
      }
      return *is_log_encrypted_;
    }

    bool has_key() const {
      return variables_.text("STINT_KEY_FILE") || variables_.text("STINT_KEY_COMMAND");
    }

    void keep(const std::string& text, bool is_run_plain, event& news) {
      const bool has_owner = scheme_of(run_.locate("")).empty();
      if (!has_key() && !(has_owner && is_run_plain)) {
        news.fields["path"] = keep_on_host(text);
        news.fields["kept"] = "host";
        return;
      }
      const auto key = fmt::format("crashes/{:013.0f}-{}.{}", 1e3 * news.time, random_token(),
                                   has_key() ? "encrypted" : "txt");
      const auto store = has_key() ? store_wrappers{variables_}(run_) : run_;
      store.create(key, bytes_of(text), has_owner ? readers::owner : readers::anyone);
      news.fields["path"] = run_.locate(key);
      news.fields["kept"] = has_key() ? "encrypted" : "run";
    }

    /// Appends to the launcher's one temporary file, which only its owner can read. Gives the path.
    std::string keep_on_host(const std::string& text) {
      if (!local_file_) {
        local_path_ = variables_.text("TMPDIR").value_or("/tmp") + "/stint-crashes-XXXXXX";
        local_file_ = unique_fd{::mkostemp(local_path_.data(), O_CLOEXEC | O_APPEND)};
        if (!local_file_) throw error{"cannot make " + local_path_ + ": " + errno_text()};
        notify("the records of this host's crashes are in " + local_path_);
      }
      const auto entry = text + "\n";
      if (std::cmp_not_equal(::write(local_file_.get(), entry.data(), entry.size()), entry.size()))
        throw error{"cannot write " + local_path_ + ": " + errno_text()};
      return local_path_;
    }

    any_store run_;
    environment variables_;
    event_log log_;
    std::optional<bool> is_log_encrypted_;
    unique_fd local_file_;
    std::string local_path_;
    std::mutex mutex_;
    std::vector<std::string> notices_;
  };

  std::shared_ptr<writer> writer_;
  serial_executor thread_{"stint-crash", /*exit_timeout=*/seconds{1}};
};

}  // namespace stint::detail
