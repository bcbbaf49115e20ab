#pragma once

#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include <stint/core/error.hpp>

// OpenSSL's digests and base64, for the stores' formats and protocols.

namespace stint::detail {

inline const unsigned char* as_uchars(const auto& bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

inline unsigned char* as_writable_uchars(auto&& bytes) {
  return reinterpret_cast<unsigned char*>(bytes.data());
}

inline void require_openssl(bool worked, const char* what = "AES-256-GCM and random numbers") {
  if (!worked) throw error{std::string{"OpenSSL does not offer "} + what};
}

inline std::string digest_of(const EVP_MD* kind, std::string_view bytes) {
  std::string digest(static_cast<std::size_t>(EVP_MD_get_size(kind)), '\0');
  const int status =
      EVP_Digest(bytes.data(), bytes.size(), as_writable_uchars(digest), nullptr, kind, nullptr);
  require_openssl(status == 1, EVP_MD_get0_name(kind));
  return digest;
}

inline void hmac_sha256(std::string_view key, std::string_view text,
                        std::span<std::byte, 32> code) {
  const auto* result = HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), as_uchars(text),
                            text.size(), as_writable_uchars(code), nullptr);
  require_openssl(result != nullptr, "HMAC-SHA256");
}

inline std::string to_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(as_writable_uchars(text), as_uchars(bytes), static_cast<int>(bytes.size()));
  return text;
}

inline std::string from_base64(std::string_view text) {
  std::string bytes(text.size() / 4 * 3, '\0');
  if (text.size() % 4 != 0 || EVP_DecodeBlock(as_writable_uchars(bytes), as_uchars(text),
                                              static_cast<int>(text.size())) < 0) {
    throw std::invalid_argument{"not base64"};
  }
  if (text.ends_with("=")) bytes.pop_back();
  if (text.ends_with("==")) bytes.pop_back();
  return bytes;
}

}  // namespace stint::detail
