#pragma once

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/core/environment.hpp>
#include <stint/core/time.hpp>

namespace stint::detail {

/// Returns the end to read, and the end to write.
inline std::array<unique_fd, 2> make_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw error{"cannot make a pipe: " + errno_text()};
  return {unique_fd{ends[0]}, unique_fd{ends[1]}};
}

/// A list of texts as `exec` takes it.
class exec_list {
 public:
  explicit exec_list(std::vector<std::string> texts) : texts_{std::move(texts)} {}

  explicit exec_list(const environment& variables) {
    for (const auto& [name, value] : variables.variables()) {
      texts_.emplace_back(name).append("=").append(value);
    }
  }

  std::vector<char*> pointers() {
    std::vector<char*> all;
    all.reserve(texts_.size() + 1);
    for (auto& each : texts_) all.push_back(each.data());
    all.push_back(nullptr);
    return all;
  }

 private:
  std::vector<std::string> texts_;
};

/// A child process, in a process group of its own so that all that it starts can be stopped.
class subprocess {
 public:
  /// `input` must fit into a pipe. Standard error joins the output, or is discarded.
  subprocess(const std::vector<std::string>& words, const environment& variables,
             std::span<const std::byte> input, bool keeps_errors) {
    auto [their_input, our_output] = make_pipe();
    auto [our_input, their_output] = make_pipe();
    if (::write(our_output.get(), input.data(), input.size()) < 0) {
      throw error{"cannot write to a pipe: " + errno_text()};
    }
    output_ = std::move(our_input);

    posix_spawn_file_actions_t files;
    ::posix_spawn_file_actions_init(&files);
    ::posix_spawn_file_actions_adddup2(&files, their_input.get(), STDIN_FILENO);
    ::posix_spawn_file_actions_adddup2(&files, their_output.get(), STDOUT_FILENO);
    keeps_errors
        ? ::posix_spawn_file_actions_adddup2(&files, their_output.get(), STDERR_FILENO)
        : ::posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_t settings;
    ::posix_spawnattr_init(&settings);
    ::posix_spawnattr_setsigmask(&settings, &none);
    ::posix_spawnattr_setflags(&settings, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    exec_list arguments{words};
    exec_list assignments{variables};
    start_error_ = ::posix_spawnp(&pid_, words.at(0).c_str(), &files, &settings,
                                  arguments.pointers().data(), assignments.pointers().data());
    ::posix_spawnattr_destroy(&settings);
    ::posix_spawn_file_actions_destroy(&files);
    is_running_ = start_error_ == 0;
  }

  subprocess(const subprocess&) = delete;
  subprocess& operator=(const subprocess&) = delete;

  ~subprocess() {
    if (!is_running_) return;
    ::kill(-pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

  /// An `errno`, or 0 if it has started.
  int start_error() const { return start_error_; }

  /// Returns the wait status, which is 0 where SIGCHLD is ignored, or nothing at the timeout. It
  /// waits for the program and not for the pipe, which a daemon may keep open. `read_from` takes
  /// some output from a descriptor, and returns what `read` returned.
  std::optional<int> await(seconds timeout, const std::function<ssize_t(int)>& read_from) {
    const auto deadline = deadline_after(timeout);
    int status = 0;
    for (pollfd pipe{output_.get(), POLLIN, 0}; is_running_;) {
      if (clock::now() > deadline) return std::nullopt;
      is_running_ = ::waitpid(pid_, &status, WNOHANG) == 0;
      while (::poll(&pipe, 1, is_running_ ? 2 : 0) > 0 && clock::now() <= deadline) {
        if (read_from(pipe.fd) == 0) pipe.fd = -1;
      }
    }
    return status;
  }

 private:
  pid_t pid_ = 0;
  int start_error_ = 0;
  bool is_running_ = false;
  unique_fd output_;
};

}  // namespace stint::detail
