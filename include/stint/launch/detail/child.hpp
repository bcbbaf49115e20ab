#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <optional>
#include <string>
#include <vector>

#include <stint/core/detail/crash_handler.hpp>
#include <stint/core/detail/subprocess.hpp>
#include <stint/core/environment.hpp>
#include <stint/launch/detail/output.hpp>

namespace stint::detail {

struct child_exit {
  int status = 0;  ///< Meaningful if there was no signal.
  int signal = 0;
  std::string message{};         ///< From `guarded_main`.
  std::string standard_error{};  ///< Its end.
  std::string trace{};           ///< From the `crash_handler`.
  bool was_frozen = false;       ///< And so the launcher has killed it.

  bool succeeded() const { return signal == 0 && status == exit_status::success; }
};

/// One of the launcher's processes, in a process group of its own. The whole group is killed when
/// the program ends, when this object is destroyed, and when the launcher dies, even by SIGKILL.
class child {
 public:
  child(const std::vector<std::string>& command, environment variables, bool takes_stack,
        output_queue& output, output_queue& errors) {
    auto [errors_here, errors_there] = socket_pair();
    auto [liveness_there, liveness_here] = make_pipe();
    auto [exec_result, exec_failure] = make_pipe();
    variables.set("STINT_ERROR_FD", std::to_string(errors_there.get()));
    auto [relayed, standard_error] = make_pipe();
    if (!stderr_tail_) throw error{"cannot pass on a process's output: " + errno_text()};
    stderr_relay_.emplace(std::move(relayed), [this, &errors](std::string text) {
      keep_tail(text);
      errors.write(std::move(text));
    });
    auto [printed, standard_output] = make_stdout_channel();
    if (standard_output) {
      stdout_relay_.emplace(std::move(printed), std::bind_front(&output_queue::write, &output));
    }
    variables.set("STINT_STDERR_TAIL", "/proc/self/fd/" + std::to_string(stderr_tail_.get()));
    if (takes_stack && trace_) variables.set("STINT_CRASH_FD", std::to_string(trace_.get()));
    exec_list words{command};
    exec_list assignments{variables};
    const auto arguments = words.pointers();
    const auto assigned = assignments.pointers();

    const pid_t parent = ::getpid();
    pid_ = ::fork();
    if (pid_ < 0) throw error{"cannot start a process: " + errno_text()};
    if (pid_ == 0) {
      bind_to_parent(parent, liveness_there.get());
      ::fcntl(errors_there.get(), F_SETFD, 0);
      ::fcntl(stderr_tail_.get(), F_SETFD, 0);
      ::fcntl(trace_.get(), F_SETFD, 0);
      ::dup2(standard_error.get(), STDERR_FILENO);
      if (standard_output) ::dup2(standard_output.get(), STDOUT_FILENO);
      ::execvpe(arguments[0], arguments.data(), assigned.data());
      const int cause = errno;
      ::_exit(::write(exec_failure.get(), &cause, sizeof cause) < 0 ? 126 : 127);
    }
    exec_failure = unique_fd{};
    if (int cause = 0; ::read(exec_result.get(), &cause, sizeof cause) > 0) {
      ::waitpid(pid_, nullptr, 0);
      throw config_error{"cannot run " + command[0] + ": " + errno_text(cause)};
    }
    errors_ = std::move(errors_here);
    liveness_pipe_ = std::move(liveness_here);
  }

  ~child() {
    if (!reaped_) reap();
  }

  int pid() const { return pid_; }

  void signal(int number) const {
    if (!reaped_) ::kill(-pid_, number);
  }

  /// How the program ended, or nothing while it runs. A preemption signal kills a wrapper script
  /// but not the trainer below it, so after that signal the program runs while any descendant does.
  std::optional<child_exit> poll(bool is_preempted = false) {
    siginfo_t info{};
    ::waitid(P_PID, static_cast<id_t>(pid_), &info, WEXITED | WNOHANG | WNOWAIT);
    if (info.si_pid == 0) return std::nullopt;
    const bool killed_by_preemption =
        is_preempted && info.si_code == CLD_KILLED &&
        (info.si_status == SIGTERM || info.si_status == SIGUSR1 || info.si_status == SIGUSR2);
    // The liveness pipe reports an error once no process has its other end.
    if (pollfd liveness{liveness_pipe_.get(), 0, 0};
        killed_by_preemption && ::poll(&liveness, 1, 0) == 0) {
      return std::nullopt;
    }
    reap();
    std::array<char, 4096> text{};
    ::recv(errors_.get(), text.data(), text.size() - 1, MSG_DONTWAIT);
    if (killed_by_preemption) return child_exit{exit_status::requeue, 0, text.data()};
    const bool exited = info.si_code == CLD_EXITED;
    return child_exit{exited ? info.si_status : 0, exited ? 0 : info.si_status, text.data(), tail_,
                      read_trace()};
  }

 private:
  static std::array<unique_fd, 2> socket_pair() {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      throw error{"cannot make a socket: " + errno_text()};
    }
    return {unique_fd{ends[0]}, unique_fd{ends[1]}};
  }

  /// Runs between fork and exec. The death signal reaches only this process, so a pipe covers its
  /// descendants: when the parent's end closes, the kernel sends the group its I/O signal, SIGKILL.
  static void bind_to_parent(pid_t parent, int liveness) {
    ::setpgid(0, 0);
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(exit_status::failure);
    ::fcntl(liveness, F_SETOWN, -::getpid());
    ::fcntl(liveness, F_SETSIG, SIGKILL);
    ::fcntl(liveness, F_SETFL, O_ASYNC);
    ::fcntl(liveness, F_SETFD, 0);
    std::signal(SIGINT, SIG_DFL);  // A shell ignores it in the background, and it ends the job.
    sigset_t none;
    sigemptyset(&none);
    ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
  }

  /// Keeps the end of standard error in a memory file, which the child's hang dumps quote. The text
  /// never gets shorter, so the file needs no truncating.
  void keep_tail(const std::string& text) {
    constexpr std::size_t kept_bytes = 4096;
    tail_.append(text);
    if (tail_.size() > kept_bytes) tail_.erase(0, tail_.size() - kept_bytes);
    [[maybe_unused]] const auto written =
        ::pwrite(stderr_tail_.get(), tail_.data(), tail_.size(), 0);
  }

  std::string read_trace() const {
    constexpr off_t longest = 16 << 20;
    struct stat status{};
    ::fstat(trace_.get(), &status);
    std::string bytes(static_cast<std::size_t>(std::min(status.st_size, longest)), '\0');
    const auto got = ::pread(trace_.get(), bytes.data(), bytes.size(), 0);
    bytes.resize(got > 0 ? static_cast<std::size_t>(got) : 0);
    return bytes;
  }

  /// The group is killed first, while the unreaped leader still keeps its id from being reused.
  void reap() {
    signal(SIGKILL);
    ::waitpid(pid_, nullptr, 0);
    reaped_ = true;
    stdout_relay_.reset();
    stderr_relay_.reset();
  }

  pid_t pid_ = -1;
  bool reaped_ = false;
  unique_fd errors_;
  unique_fd liveness_pipe_;
  unique_fd stderr_tail_{::memfd_create("stint-relay", MFD_CLOEXEC)};
  std::string tail_;
  unique_fd trace_{::memfd_create(crash_trace::file_name, MFD_CLOEXEC)};
  std::optional<output_relay> stderr_relay_;
  std::optional<output_relay> stdout_relay_;
};

}  // namespace stint::detail
