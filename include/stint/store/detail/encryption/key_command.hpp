#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <climits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/subprocess.hpp>
#include <stint/core/time.hpp>
#include <stint/store/detail/encryption/key_record.hpp>

namespace stint::detail {

/// Runs the user's program, such as a KMS client, to wrap and unwrap data keys. Errors quote only
/// the program's name, and its standard error is discarded: the rest may be secret.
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
  /// This much fits into any pipe, so the input can be written before the program starts.
  static constexpr std::size_t longest = PIPE_BUF;

  /// Returns the program's output, or nothing if the program refuses the key.
  std::optional<secret> run(const char* verb, std::span<const std::byte> input) const {
    auto words = words_;
    words.emplace_back(verb);
    subprocess program{words, environment::of_process(), input, /*keeps_errors=*/false};
    const int code = program.start_error();
    if (code == EAGAIN || code == ENOMEM) fail("cannot be started: " + errno_text(code));
    if (code != 0) throw config_error{fmt::format("cannot run {}: {}", name(), errno_text(code))};

    secret answer{longest + 1};
    const int status = collect(program, answer);
    if (WIFSIGNALED(status)) fail(fmt::format("was killed by signal {}", WTERMSIG(status)));
    if (WEXITSTATUS(status) == exit_status::bad_input) return std::nullopt;
    if (status != 0) fail(fmt::format("ended `{}` with status {}", verb, WEXITSTATUS(status)));
    return answer;
  }

  int collect(subprocess& program, secret& answer) const {
    std::size_t size = 0;
    const auto status = program.await(timeout_, [&](int from) {
      const auto got = ::read(from, &answer.bytes()[size], answer.size() - size);
      if (got > 0) size += static_cast<std::size_t>(got);
      if (size <= longest) return got;
      throw config_error{fmt::format("{} answered with over {} bytes", name(), longest)};
    });
    if (!status) fail(fmt::format("has not answered in {:g} s", timeout_.count()));
    answer.shrink_to(size);
    return *status;
  }

  [[noreturn]] void fail(const std::string& what) const {
    throw storage_error{name() + " " + what};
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
