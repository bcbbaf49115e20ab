#pragma once

#include <openssl/crypto.h>
#include <openssl/rand.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include <stint/store/detail/bytes.hpp>
#include <stint/store/detail/openssl.hpp>

// The OpenSSL primitives of the encrypted store.
namespace stint::detail {

using byte_string = std::vector<std::byte>;

inline constexpr std::size_t key_bytes = 32;
inline constexpr std::size_t nonce_bytes = 12;
inline constexpr std::size_t tag_bytes = 16;

inline void randomize(std::span<std::byte> bytes) {
  require_openssl(RAND_bytes(as_writable_uchars(bytes), static_cast<int>(bytes.size())) == 1);
}

/// Key material: bytes that are never copied, and are wiped before their memory is freed.
class secret {
 public:
  explicit secret(std::size_t size = key_bytes) : bytes_(size) {}
  secret(secret&&) = default;
  secret& operator=(secret&&) = delete;
  ~secret() { shrink_to(0); }

  std::span<std::byte> bytes() { return bytes_; }
  std::span<const std::byte> bytes() const { return bytes_; }
  std::size_t size() const { return bytes_.size(); }

  void shrink_to(std::size_t size) {
    if (size >= bytes_.size()) return;
    OPENSSL_cleanse(&bytes_[size], bytes_.size() - size);
    bytes_.erase(bytes_.begin() + static_cast<std::ptrdiff_t>(size), bytes_.end());
  }

 private:
  byte_string bytes_;
};

/// Derives a key for one purpose from another key.
inline secret derive(const secret& key, std::string_view purpose) {
  secret derived;
  hmac_sha256(text_of(key.bytes()), purpose, derived.bytes().first<key_bytes>());
  return derived;
}

/// AES-256-GCM under one key, for one thread. Sealed bytes are the ciphertext and then the tag.
class gcm {
 public:
  using nonce = std::span<const std::byte, nonce_bytes>;

  explicit gcm(const secret& key) {
    require_openssl(context_ && EVP_CipherInit_ex(context_.get(), EVP_aes_256_gcm(), nullptr,
                                                  as_uchars(key.bytes()), nullptr, 1) == 1);
  }

  void seal(nonce once, std::span<const std::byte> plain, std::span<std::byte> sealed,
            std::span<const std::byte> associated = {}) {
    transform(true, once, associated, plain, sealed);
    require_openssl(finish());
    require_openssl(EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_GET_TAG, tag_bytes,
                                        &sealed[plain.size()]) == 1);
  }

  /// Whether the bytes are authentic. If not, `plain` holds zeros.
  [[nodiscard]] bool open(nonce once, std::span<const std::byte> sealed, std::span<std::byte> plain,
                          std::span<const std::byte> associated = {}) {
    std::array<std::byte, tag_bytes> tag{};
    std::ranges::copy(sealed.last(tag_bytes), tag.begin());
    transform(false, once, associated, sealed.first(sealed.size() - tag_bytes), plain);
    require_openssl(
        EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_SET_TAG, tag_bytes, tag.data()) == 1);
    if (finish()) return true;
    std::ranges::fill(plain, std::byte{});
    return false;
  }

 private:
  void transform(bool encrypt, nonce once, std::span<const std::byte> associated,
                 std::span<const std::byte> from, std::span<std::byte> to) {
    require_openssl(EVP_CipherInit_ex(context_.get(), nullptr, nullptr, nullptr, as_uchars(once),
                                      encrypt ? 1 : 0) == 1);
    update(associated, nullptr);
    update(from, as_writable_uchars(to));
  }

  void update(std::span<const std::byte> from, unsigned char* to) {
    int count = 0;
    require_openssl(from.empty() || EVP_CipherUpdate(context_.get(), to, &count, as_uchars(from),
                                                     static_cast<int>(from.size())) == 1);
  }

  bool finish() {
    unsigned char nothing = 0;
    int count = 0;
    return EVP_CipherFinal_ex(context_.get(), &nothing, &count) == 1;
  }

  std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> context_{EVP_CIPHER_CTX_new(),
                                                                      EVP_CIPHER_CTX_free};
};

}  // namespace stint::detail
