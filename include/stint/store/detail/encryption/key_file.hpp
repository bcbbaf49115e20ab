#pragma once

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <stint/core/detail/posix.hpp>
#include <stint/store/detail/encryption/key_record.hpp>
#include <stint/store/detail/text.hpp>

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
  const int decoded = EVP_DecodeBlock(as_writable_uchars(key.bytes()),
                                      as_uchars(std::as_bytes(std::span{text})), letters);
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
  text = without_blanks(text);
  if (auto key = key_from_hex(text)) return std::move(*key);
  if (auto key = key_from_base64(text)) return std::move(*key);
  throw config_error{fmt::format(
      "the key file {} must hold one 256-bit key and nothing else: 64 hexadecimal digits or 44 of "
      "base64, in ASCII, or 32 random bytes. Its {} bytes are none of these; "
      "`openssl rand -hex 32` makes a key",
      path, contents.size())};
}

inline key_wrapper wrapper_from_file(const std::string& path) {
  constexpr std::size_t wrapped_bytes = nonce_bytes + key_bytes + tag_bytes;
  const auto own = std::make_shared<const secret>(read_key_file(path));
  const auto wrap = [own](const secret& key) {
    byte_string wrapped(wrapped_bytes);
    const auto nonce = std::span{wrapped}.first<nonce_bytes>();
    randomize(nonce);
    gcm{*own}.seal(nonce, key.bytes(), std::span{wrapped}.subspan(nonce_bytes));
    return wrapped;
  };
  const auto unwrap = [own](std::span<const std::byte> wrapped) -> std::optional<secret> {
    secret key;
    if (wrapped.size() != wrapped_bytes ||
        !gcm{*own}.open(wrapped.first<nonce_bytes>(), wrapped.subspan(nonce_bytes), key.bytes())) {
      return std::nullopt;
    }
    return key;
  };
  return {key_wrapper::method::file, fmt::format("the key in {}", path), wrap, unwrap};
}

}  // namespace stint::detail
