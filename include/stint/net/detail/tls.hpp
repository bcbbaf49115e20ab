#pragma once

#include <openssl/err.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include <stint/net/detail/socket.hpp>

namespace stint::detail {

/// The TLS settings of a `transport`: version 1.3 with X25519 and a pre-shared key, by which both
/// ends prove that they know the job's secret.
class tls_context {
 public:
  explicit tls_context(std::string_view secret) {
    SHA256(reinterpret_cast<const unsigned char*>(secret.data()), secret.size(), key_.data());
    auto* context = handle_.get();
    if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
        SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1 ||
        SSL_CTX_set1_groups_list(context, "X25519") != 1) {
      throw error{"OpenSSL does not offer TLS 1.3 with AES-GCM and X25519"};
    }
    // No certificate and no older cipher is ever used, but a handshake walks through both lists.
    SSL_CTX_set1_sigalgs_list(context, "ed25519");
    SSL_CTX_set_cipher_list(context, "PSK-AES128-GCM-SHA256");
    SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                  SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_app_data(context, this);
    SSL_CTX_set_psk_client_callback(context, client_key);
    SSL_CTX_set_psk_server_callback(context, server_key);
  }

  ~tls_context() { OPENSSL_cleanse(key_.data(), key_.size()); }

  SSL_CTX* native_handle() const { return handle_.get(); }

 private:
  static unsigned server_key(SSL* session, const char* /*identity*/, unsigned char* out,
                             unsigned capacity) {
    const auto& key =
        static_cast<tls_context*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(session)))->key_;
    if (capacity < key.size()) return 0;
    std::ranges::copy(key, out);
    return static_cast<unsigned>(key.size());
  }

  static unsigned client_key(SSL* session, const char* /*hint*/, char* identity,
                             unsigned identity_capacity, unsigned char* out, unsigned capacity) {
    OPENSSL_strlcpy(identity, "stint", identity_capacity);
    return server_key(session, identity, out, capacity);
  }

  std::array<unsigned char, SHA256_DIGEST_LENGTH> key_{};
  std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> handle_{SSL_CTX_new(TLS_method()),
                                                            SSL_CTX_free};
};

/// TLS over a non-blocking socket; the handshake happens inside the first reads and writes.
/// Both calls return 0 when they would block, and throw `regroup` when the connection is lost.
///
/// Unlike `asio::ssl::stream`, a write reaches the kernel before it returns. The commit vote
/// depends on that: a verdict has left the process before its step is logged.
class tls_stream {
 public:
  enum class role : std::uint8_t { client, server };

  tls_stream(const tls_context& context, int fd, role side)
      : session_{SSL_new(context.native_handle()), SSL_free} {
    if (!session_ || SSL_set_fd(session_.get(), fd) != 1) throw regroup{"OpenSSL is out of memory"};
    if (side == role::server) {
      SSL_set_accept_state(session_.get());
      return;
    }
    // With no trusted certificate, this refuses a server that offers one in place of the key.
    SSL_set_verify(session_.get(), SSL_VERIFY_PEER, nullptr);
    SSL_set_connect_state(session_.get());
  }

  std::size_t read_some(std::span<char> into) {
    std::size_t done = 0;
    clear_errors();
    check(SSL_read_ex(session_.get(), into.data(), into.size(), &done));
    return done;
  }

  std::size_t write_some(std::string_view bytes) {
    std::size_t done = 0;
    clear_errors();
    check(SSL_write_ex(session_.get(), bytes.data(), bytes.size(), &done));
    return done;
  }

  /// Whether the last call stopped for want of room in the socket.
  bool wants_to_write() const { return SSL_want_write(session_.get()); }

 private:
  /// Looks before it clears OpenSSL's error queue, since clearing costs as much as a small read.
  static void clear_errors() {
    if (ERR_peek_error() != 0) ERR_clear_error();
  }

  void check(int result) const {
    const int cause = errno;
    const int status = SSL_get_error(session_.get(), result);
    if (result > 0 || status == SSL_ERROR_WANT_READ || status == SSL_ERROR_WANT_WRITE) return;
    const auto code = ERR_peek_error();
    if (status == SSL_ERROR_SYSCALL && cause != 0) throw_link_error(cause);
    if (status != SSL_ERROR_SSL || ERR_GET_REASON(code) == SSL_R_UNEXPECTED_EOF_WHILE_READING) {
      throw regroup{"connection closed"};
    }
    const char* reason = ERR_reason_error_string(code);
    throw regroup{std::string{"TLS failed ("} + (reason != nullptr ? reason : "no reason given") +
                  "); the job secrets may differ"};
  }

  std::unique_ptr<SSL, decltype(&SSL_free)> session_;
};

}  // namespace stint::detail
