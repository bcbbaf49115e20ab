#pragma once

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/core/time.hpp>
#include <stint/store/detail/key_wrapper.hpp>

namespace stint::detail {

/// A program that wraps and unwraps keys, from its standard input to its standard output. What it
/// prints on standard error is discarded, and only its name is quoted: the rest may be secret.
class key_command {
 public:
  key_command(std::vector<std::string> words, seconds timeout)
      : words_{std::move(words)}, timeout_{timeout} {
    if (words_.empty() || words_[0].empty()) throw config_error{"the key command is empty"};
    if (!(timeout > seconds{} && timeout < std::chrono::years{1})) {
      throw config_error{fmt::format("the timeout of {} must be positive and finite, not {:g} s",
                                     name(), timeout.count())};
    }
  }

  std::string name() const { return fmt::format("the key command {}", words_[0]); }

  byte_string wrap(const secret& key) const {
    const auto answer = run("wrap", key.bytes());
    if (!answer) throw config_error{fmt::format("{} refused to wrap a key", name())};
    const auto wrapped = answer->bytes();
    if (!std::ranges::search(wrapped, key.bytes()).empty()) {
      throw config_error{fmt::format("{} answered `wrap` with the key itself", name())};
    }
    return {wrapped.begin(), wrapped.end()};
  }

  std::optional<secret> unwrap(std::span<const std::byte> wrapped) const {
    if (wrapped.size() > longest) return std::nullopt;
    auto key = run("unwrap", wrapped);
    if (key && key->size() != key_bytes) {
      throw config_error{fmt::format("{} answered `unwrap` with {} bytes, not the {} of a raw key",
                                     name(), key->size(), key_bytes)};
    }
    return key;
  }

 private:
  /// So much fits into any pipe, so the input is written before there is a reader to wait for.
  static constexpr std::size_t longest = PIPE_BUF;

  /// Nothing if the program refuses.
  std::optional<secret> run(const char* verb, std::span<const std::byte> input) const {
    auto [their_input, our_output] = make_pipe();
    auto [our_input, their_output] = make_pipe();
    if (::write(our_output.get(), input.data(), input.size()) < 0) fail("cannot be fed", errno);
    our_output = unique_fd{};
    const pid_t pid = spawn(verb, their_input.get(), their_output.get());
    their_output = unique_fd{};

    secret answer{longest + 1};
    const int status = collect(pid, our_input.get(), answer);
    if (WIFSIGNALED(status)) fail(fmt::format("was killed by signal {}", WTERMSIG(status)));
    if (WEXITSTATUS(status) == exit_status::bad_input) return std::nullopt;
    if (status != 0) fail(fmt::format("ended `{}` with status {}", verb, WEXITSTATUS(status)));
    return answer;
  }

  /// Reads until the program ends, not until the pipe does: it may leave an agent running.
  int collect(pid_t pid, int from, secret& answer) const {
    bool ended = false;
    const scope_exit stop{[&] {
      if (ended) return;
      ::kill(-pid, SIGKILL);
      ::waitpid(pid, nullptr, 0);
    }};
    const auto deadline = deadline_after(timeout_);
    std::size_t size = 0;
    int status = 0;  // Stays so where SIGCHLD is ignored. Every answer is checked anyway.
    for (pollfd pipe{from, POLLIN, 0}; !ended;) {
      ended = ::waitpid(pid, &status, WNOHANG) != 0;
      while (::poll(&pipe, 1, ended ? 0 : 2) > 0) {
        const auto got = ::read(from, &answer.bytes()[size], answer.size() - size);
        if (got == 0) pipe.fd = -1;
        if (got > 0) size += static_cast<std::size_t>(got);
        if (size > longest) {
          throw config_error{fmt::format("{} answered with over {} bytes", name(), longest)};
        }
      }
      if (!ended && clock::now() > deadline) {
        fail(fmt::format("has not answered in {:g} s", timeout_.count()));
      }
    }
    answer.shrink_to(size);
    return status;
  }

  /// In a process group of its own, so that all it starts can be stopped.
  pid_t spawn(const char* verb, int input, int output) const {
    auto words = words_;
    words.emplace_back(verb);
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](auto& word) { return word.data(); });

    posix_spawn_file_actions_t files;
    ::posix_spawn_file_actions_init(&files);
    ::posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
    ::posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    ::posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_t settings;
    ::posix_spawnattr_init(&settings);
    ::posix_spawnattr_setsigmask(&settings, &none);
    ::posix_spawnattr_setflags(&settings, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    pid_t pid = 0;
    const int code =
        ::posix_spawnp(&pid, arguments[0], &files, &settings, arguments.data(), environ);
    ::posix_spawnattr_destroy(&settings);
    ::posix_spawn_file_actions_destroy(&files);

    if (code == EAGAIN || code == ENOMEM) fail("cannot be started", code);
    if (code != 0) throw config_error{fmt::format("cannot run {}: {}", name(), errno_text(code))};
    return pid;
  }

  std::array<unique_fd, 2> make_pipe() const {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot be given a pipe", errno);
    return {unique_fd{ends[0]}, unique_fd{ends[1]}};
  }

  [[noreturn]] void fail(const std::string& what, int code = 0) const {
    throw storage_error{code == 0 ? fmt::format("{} {}", name(), what)
                                  : fmt::format("{} {}: {}", name(), what, errno_text(code))};
  }

  std::vector<std::string> words_;
  seconds timeout_;
};

inline key_wrapper wrapper_from_command(const key_command& command) {
  return {key_wrapper::method::command, command.name(),
          [command](const secret& key) { return command.wrap(key); },
          [command](std::span<const std::byte> wrapped) { return command.unwrap(wrapped); }};
}

}  // namespace stint::detail
