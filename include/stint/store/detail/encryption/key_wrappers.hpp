#pragma once

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/subprocess.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/core/time.hpp>
#include <stint/store/detail/encryption/key_record.hpp>

// The two kinds of `wrapping_key`: a key in a file, and a command that holds the key.
namespace stint::detail {

/// Reads the file of `wrapping_key::from_file`. It uses no stream, whose buffer would keep a copy.
inline secret read_secret_file(const std::string& path) {
  const unique_fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  const auto failure = [&] {
    const bool may_be_a_key = path.size() >= 43 && path.find_first_of("._-") == std::string::npos &&
                              (path.ends_with('=') || path.find('/') == std::string::npos);
    return config_error{fmt::format("cannot read the key file {}: {}",
                                    may_be_a_key ? "(its name looks like a key)" : path,
                                    errno_text())};
  };
  if (!file) throw failure();
  secret contents{4096};
  std::size_t size = 0;
  while (size < contents.size()) {
    const auto got = ::read(file.get(), &contents.bytes()[size], contents.size() - size);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) throw failure();
    if (got > 0) size += static_cast<std::size_t>(got);
  }
  contents.shrink_to(size);
  return contents;
}

inline std::optional<secret> key_from_hex(std::string_view text) {
  if (text.size() != 2 * key_bytes) return std::nullopt;
  secret key;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const int digit = OPENSSL_hexchar2int(static_cast<unsigned char>(text[i]));
    if (digit < 0) return std::nullopt;
    key.bytes()[i / 2] = key.bytes()[i / 2] << 4U | static_cast<std::byte>(digit);
  }
  return key;
}

inline std::optional<secret> key_from_base64(std::string_view text) {
  constexpr std::size_t letters = 44;
  if (text.size() != letters || text.find('=') != letters - 1) return std::nullopt;
  secret key{key_bytes + 1};  // The padding is decoded too.
  const int decoded = EVP_DecodeBlock(as_writable_uchars(key.bytes()), as_uchars(text), letters);
  if (decoded != key_bytes + 1) return std::nullopt;
  key.shrink_to(key_bytes);
  return key;
}

/// Decodes a 256-bit key that is in hexadecimal, in base64 or raw. No error quotes the contents.
inline secret read_key_file(const std::string& path) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  auto contents = read_secret_file(path);
  auto text = text_of(contents.bytes());
  const auto is_binary = [](unsigned char each) {
    return each >= 0x80 || (each < ' ' && each != '\t' && each != '\r' && each != '\n');
  };
  // 32 letters are a password, or half a key in hexadecimal.
  if (text.size() == key_bytes && std::ranges::any_of(text, is_binary)) return contents;

  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  text = trimmed(text);
  if (auto key = key_from_hex(text)) return std::move(*key);
  if (auto key = key_from_base64(text)) return std::move(*key);
  throw config_error{fmt::format(
      "the key file {} must hold one 256-bit key and nothing else: 64 hexadecimal digits or 44 of "
      "base64, in ASCII, or 32 random bytes. Its {} bytes are none of these; "
      "`openssl rand -hex 32` makes a key",
      path, contents.size())};
}

/// Seals data keys with the key in a file, each behind a random nonce.
class key_file final : public key_wrapper {
 public:
  explicit key_file(const std::string& path)
      : key_wrapper{method::file, "the key in " + path}, own_{read_key_file(path)} {}

  std::string wrap(const secret& key) const override {
    std::array<std::byte, wrapped_bytes> wrapped{};
    const auto nonce = std::span{wrapped}.first<nonce_bytes>();
    randomize(nonce);
    gcm{own_}.seal(nonce, key.bytes(), std::span{wrapped}.subspan(nonce_bytes));
    return std::string{text_of(wrapped)};
  }

  std::optional<secret> unwrap(std::span<const std::byte> wrapped) const override {
    secret key;
    const bool is_own =
        wrapped.size() == wrapped_bytes &&
        gcm{own_}.open(wrapped.first<nonce_bytes>(), wrapped.subspan(nonce_bytes), key.bytes());
    return is_own ? std::optional{std::move(key)} : std::nullopt;
  }

 private:
  static constexpr std::size_t wrapped_bytes = nonce_bytes + key_bytes + tag_bytes;

  secret own_;
};

/// Runs the user's program, such as a KMS client, to wrap and unwrap data keys. Errors quote only
/// the program's name, and its standard error is discarded: the rest may be secret.
class key_command final : public key_wrapper {
 public:
  key_command(std::vector<std::string> words, seconds timeout)
      : key_wrapper{method::command, "the key command " + words[0]},
        words_{std::move(words)},
        timeout_{timeout} {
    if (timeout > seconds{} && timeout < std::chrono::years{1}) return;
    throw config_error{fmt::format("the timeout of {} must be positive and finite, not {:g} s",
                                   name, timeout.count())};
  }

  std::string wrap(const secret& key) const override {
    const auto answer = run("wrap", key.bytes());
    if (!answer) throw config_error{name + " refused to wrap a key"};
    const auto wrapped = text_of(answer->bytes());
    if (!contains(wrapped, text_of(key.bytes()))) return std::string{wrapped};
    throw config_error{name + " answered `wrap` with the key itself"};
  }

  std::optional<secret> unwrap(std::span<const std::byte> wrapped) const override {
    if (wrapped.size() > longest) return std::nullopt;
    auto key = run("unwrap", wrapped);
    if (!key || key->size() == key_bytes) return key;
    throw config_error{fmt::format("{} answered `unwrap` with {} bytes, not the {} of a raw key",
                                   name, key->size(), key_bytes)};
  }

 private:
  /// This much fits into any pipe, so the input can be written before the program starts.
  static constexpr std::size_t longest = PIPE_BUF;

  /// Returns the program's output, or nothing if the program refuses the key.
  std::optional<secret> run(const char* verb, std::span<const std::byte> input) const {
    const auto fail = [&](const std::string& what) { throw storage_error{name + " " + what}; };
    auto words = words_;
    words.emplace_back(verb);
    subprocess program{words, environment::of_process(), input, /*keeps_errors=*/false};
    const int code = program.start_error();
    if (code == EAGAIN || code == ENOMEM) fail("cannot be started: " + errno_text(code));
    if (code != 0) throw config_error{fmt::format("cannot run {}: {}", name, errno_text(code))};

    secret answer{longest + 1};
    std::size_t size = 0;
    const auto status = program.await(timeout_, [&](int from) {
      const auto got = ::read(from, &answer.bytes()[size], answer.size() - size);
      if (got > 0) size += static_cast<std::size_t>(got);
      if (size <= longest) return got;
      throw config_error{fmt::format("{} answered with over {} bytes", name, longest)};
    });
    if (!status) fail(fmt::format("has not answered in {:g} s", timeout_.count()));
    if (WIFSIGNALED(*status)) fail(fmt::format("was killed by signal {}", WTERMSIG(*status)));
    if (WEXITSTATUS(*status) == exit_status::bad_input) return std::nullopt;
    if (*status != 0) fail(fmt::format("ended `{}` with status {}", verb, WEXITSTATUS(*status)));
    answer.shrink_to(size);
    return answer;
  }

  std::vector<std::string> words_;
  seconds timeout_;
};

}  // namespace stint::detail
