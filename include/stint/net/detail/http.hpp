#pragma once

#include <curl/curl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/detail/text.hpp>
#include <stint/core/error.hpp>
#include <stint/core/time.hpp>

namespace stint::detail {

/// Paths of PEM files. Without a CA the system's are trusted; with one, no other is.
struct http_credentials {
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;
};

struct http_request {
  const char* method = "GET";
  std::string url;
  std::vector<std::string> headers;  ///< Each is `Name: value`.
  std::string_view body;
  seconds timeout{};
  /// If it is not zero, the request also fails when no byte has moved for about this long.
  seconds silence{};
  /// If it is not empty, it takes the body of a successful reply, which must fit.
  std::span<std::byte> into{};
};

struct http_reply {
  long status = 0;
  std::string body;
  std::size_t delivered = 0;                     ///< The bytes that went to the request's `into`.
  std::map<std::string, std::string> headers{};  ///< By their names in lower case.

  std::string header(const char* name) const {
    return headers.contains(name) ? headers.at(name) : "";
  }
};

/// No whole reply came. The server may have acted on the request, or may yet.
struct http_error : error {
  enum class cause : std::uint8_t { connection, timeout, certificate };

  http_error(cause of_kind, const std::string& what) : error{what}, kind{of_kind} {}

  cause kind;
};

/// Blocking HTTP/1.1 over libcurl, for the S3, etcd and Kubernetes clients. Any number of threads
/// may call, and connections are kept for the next call. It follows no redirect and uses no proxy.
class http_client {
 public:
  explicit http_client(http_credentials credentials) : credentials_{std::move(credentials)} {
    static const CURLcode initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
    require(initialised);
  }

  /// Throws `http_error`. A request that meets a stale connection is sent a second time.
  http_reply send(const http_request& request) const {
    std::array<char, CURL_ERROR_SIZE> problem{};
    const auto headers = header_list(request.headers);
    transfer call{take_handle(), request.into};
    call.set(CURLOPT_ERRORBUFFER, problem.data());
    call.set(CURLOPT_HTTPHEADER, headers.get());
    set_connection(call);
    set_request(call, request);
    if (const auto result = curl_easy_perform(call.curl.get()); result != CURLE_OK) {
      const std::string what = problem[0] != '\0' ? problem.data() : curl_easy_strerror(result);
      throw http_error{cause_of(result, what), what};
    }
    call.reply.status = call.status();
    for (curl_header* each = nullptr;
         (each = curl_easy_nextheader(call.curl.get(), CURLH_HEADER, -1, each)) != nullptr;) {
      call.reply.headers.emplace(lowered(each->name), trimmed(each->value));
    }
    curl_easy_reset(call.curl.get());
    const std::scoped_lock lock{mutex_};
    idle_.push_back(std::move(call.curl));
    return std::move(call.reply);
  }

 private:
  /// It runs one request at a time, and keeps the connections of earlier ones.
  using handle = std::unique_ptr<CURL, void (*)(CURL*)>;
  using header_owner = std::unique_ptr<curl_slist, void (*)(curl_slist*)>;

  struct transfer {
    handle curl;
    std::span<std::byte> into;
    http_reply reply{};

    void set(CURLoption option, auto value) const {
      require(curl_easy_setopt(curl.get(), option, value));
    }

    long status() const {
      long code = 0;
      curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &code);
      return code;
    }
  };

  static void require(CURLcode result) {
    if (result != CURLE_OK) throw error{std::string{"libcurl: "} + curl_easy_strerror(result)};
  }

  void set_connection(const transfer& call) const {
    call.set(CURLOPT_BUFFERSIZE, 512L << 10);
    call.set(CURLOPT_UPLOAD_BUFFERSIZE, 512L << 10);
    call.set(CURLOPT_OPENSOCKETFUNCTION, &open_socket);
    call.set(CURLOPT_PROTOCOLS_STR, "http,https");
    call.set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    call.set(CURLOPT_PROXY, "");
    call.set(CURLOPT_NOSIGNAL, 1L);
    call.set(CURLOPT_QUICK_EXIT, 1L);  // Or a name lookup that hangs would outlast the timeout.
    call.set(CURLOPT_SSLVERSION, long{CURL_SSLVERSION_TLSv1_2});
    if (!credentials_.ca_file.empty()) {
      call.set(CURLOPT_CAINFO, credentials_.ca_file.c_str());
      curl_easy_setopt(call.curl.get(), CURLOPT_CAPATH, nullptr);  // Not all TLS libraries have it.
    }
    if (!credentials_.certificate_file.empty()) {
      call.set(CURLOPT_SSLCERT, credentials_.certificate_file.c_str());
      call.set(CURLOPT_SSLKEY, credentials_.key_file.c_str());
      call.set(CURLOPT_KEYPASSWD, "");  // Or OpenSSL would ask for one on the terminal.
    }
  }

  static void set_request(transfer& call, const http_request& request) {
    const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(request.timeout).count();
    const long silence = std::chrono::ceil<std::chrono::seconds>(request.silence).count();
    call.set(CURLOPT_URL, request.url.c_str());
    call.set(CURLOPT_TIMEOUT_MS, std::max<long>(timeout, 1));  // To curl, 0 means for ever.
    call.set(CURLOPT_CONNECTTIMEOUT, silence);
    call.set(CURLOPT_LOW_SPEED_TIME, silence);
    call.set(CURLOPT_LOW_SPEED_LIMIT, silence > 0 ? 1L : 0L);
    call.set(CURLOPT_WRITEFUNCTION, &collect_body);
    call.set(CURLOPT_WRITEDATA, &call);
    const std::string_view method{request.method};
    if (method == "HEAD") call.set(CURLOPT_NOBODY, 1L);
    if (method == "POST" || method == "PUT" || method == "PATCH") {
      call.set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
      call.set(CURLOPT_POSTFIELDS, request.body.empty() ? "" : request.body.data());
    }
    call.set(CURLOPT_CUSTOMREQUEST, request.method);
  }

  static http_error::cause cause_of(CURLcode result, std::string_view what) {
    if (result == CURLE_OPERATION_TIMEDOUT) return http_error::cause::timeout;
    // A server's objection to our certificate has no code of its own, only the alert's name.
    const bool is_untrusted =
        result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE ||
        result == CURLE_SSL_CERTPROBLEM || contains(what, "alert bad certificate") ||
        contains(what, "alert certificate") || contains(what, "alert unknown ca");
    return is_untrusted ? http_error::cause::certificate : http_error::cause::connection;
  }

  static std::size_t collect_body(char* data, std::size_t /*one*/, std::size_t size,
                                  void* sink) try {
    auto& call = *static_cast<transfer*>(sink);
    if (call.into.empty() || call.status() / 100 != 2) {
      call.reply.body.append(data, size);
    } else {
      if (size > call.into.size() - call.reply.delivered) return 0;
      std::memcpy(call.into.data() + call.reply.delivered, data, size);
      call.reply.delivered += size;
    }
    return size;
  } catch (const std::bad_alloc&) {
    return 0;
  }

  static curl_socket_t open_socket(void* /*data*/, curlsocktype /*use*/, curl_sockaddr* address) {
    return ::socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
  }

  static header_owner header_list(const std::vector<std::string>& headers) {
    // The empty header saves a large body the round trip for "100 Continue".
    header_owner list{curl_slist_append(nullptr, "Expect:"), curl_slist_free_all};
    if (!list) throw std::bad_alloc{};
    for (const auto& header : headers) {
      if (!curl_slist_append(list.get(), header.c_str())) throw std::bad_alloc{};
    }
    return list;
  }

  /// Null if memory has run out, for which libcurl refuses the first option.
  handle take_handle() const {
    const std::scoped_lock lock{mutex_};
    if (idle_.empty()) return {curl_easy_init(), curl_easy_cleanup};
    auto curl = std::move(idle_.back());
    idle_.pop_back();
    return curl;
  }

  http_credentials credentials_;
  mutable std::mutex mutex_;
  mutable std::vector<handle> idle_;
};

}  // namespace stint::detail
