#pragma once

#include <curl/curl.h>
#include <strings.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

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
  std::size_t delivered = 0;           ///< The bytes that went to the request's `into`.
  std::vector<std::string> headers{};  ///< Each is `Name: value`.

  /// The value of a header, whatever the case of its name, or an empty string.
  std::string header(std::string_view name) const {
    for (const auto& line : headers) {
      if (line.find(':') != name.size()) continue;
      if (::strncasecmp(line.c_str(), name.data(), name.size()) != 0) continue;
      return line.substr(std::min(line.find_first_not_of(" \t", name.size() + 1), line.size()));
    }
    return {};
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
    auto curl = take_handle();
    const auto headers = header_list(request.headers);
    const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(request.timeout).count();
    const long silence = std::chrono::ceil<std::chrono::seconds>(request.silence).count();
    http_reply reply;
    curl->set(CURLOPT_URL, request.url.c_str());
    curl->set(CURLOPT_HTTPHEADER, headers.get());
    curl->set(CURLOPT_TIMEOUT_MS, std::max<long>(timeout, 1));  // To curl, 0 means for ever.
    curl->set(CURLOPT_HEADERDATA, &reply.headers);
    curl->set(CURLOPT_CONNECTTIMEOUT, silence);
    curl->set(CURLOPT_LOW_SPEED_TIME, silence);
    curl->set(CURLOPT_LOW_SPEED_LIMIT, silence > 0 ? 1L : 0L);
    body_sink sink{curl.get(), request.into, &reply};
    curl->set(CURLOPT_WRITEDATA, &sink);
    curl->set_method(request.method, request.body);
    reply.status = curl->perform();
    const std::scoped_lock lock{mutex_};
    idle_.push_back(std::move(curl));
    return reply;
  }

 private:
  static void require(CURLcode result) {
    if (result != CURLE_OK) throw error{std::string{"libcurl: "} + curl_easy_strerror(result)};
  }

  class handle;

  struct body_sink {
    const handle* curl;
    std::span<std::byte> into;
    http_reply* reply;
  };

  /// A libcurl handle: it runs one request at a time, and keeps the connections of earlier ones.
  class handle {
   public:
    explicit handle(const http_credentials& credentials) {
      if (!curl_) throw std::bad_alloc{};
      set(CURLOPT_ERRORBUFFER, problem_.data());
      set(CURLOPT_WRITEFUNCTION, &collect_body);
      set(CURLOPT_HEADERFUNCTION, &collect_header);
      set(CURLOPT_BUFFERSIZE, 512L << 10);
      set(CURLOPT_UPLOAD_BUFFERSIZE, 512L << 10);
      set(CURLOPT_OPENSOCKETFUNCTION, &open_socket);
      set(CURLOPT_PROTOCOLS_STR, "http,https");
      set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
      set(CURLOPT_PROXY, "");
      set(CURLOPT_NOSIGNAL, 1L);
      set(CURLOPT_QUICK_EXIT, 1L);  // Or a name lookup that hangs would outlast the timeout.
      set(CURLOPT_SSLVERSION, long{CURL_SSLVERSION_TLSv1_2});
      if (!credentials.ca_file.empty()) {
        set(CURLOPT_CAINFO, credentials.ca_file.c_str());
        curl_easy_setopt(curl_.get(), CURLOPT_CAPATH, nullptr);  // Not all TLS libraries have one.
      }
      if (!credentials.certificate_file.empty()) {
        set(CURLOPT_SSLCERT, credentials.certificate_file.c_str());
        set(CURLOPT_SSLKEY, credentials.key_file.c_str());
        set(CURLOPT_KEYPASSWD, "");  // Or OpenSSL would ask for one on the terminal.
      }
    }

    template <class Value>
    void set(CURLoption option, Value value) {
      require(curl_easy_setopt(curl_.get(), option, value));
    }

    void set_method(const char* name, std::string_view body) {
      const std::string_view method{name};
      set(CURLOPT_HTTPGET, 1L);
      if (method == "HEAD") set(CURLOPT_NOBODY, 1L);
      if (method == "POST" || method == "PUT" || method == "PATCH") {
        set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
        set(CURLOPT_POSTFIELDS, body.empty() ? "" : body.data());
      }
      set(CURLOPT_CUSTOMREQUEST, name);
    }

    /// Runs the request, and returns the reply's status.
    long perform() {
      if (const auto result = curl_easy_perform(curl_.get()); result != CURLE_OK) {
        const std::string what = problem_[0] != '\0' ? problem_.data() : curl_easy_strerror(result);
        throw http_error{cause_of(result, what), what};
      }
      return status();
    }

   private:
    long status() const {
      long code = 0;
      curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &code);
      return code;
    }

    static http_error::cause cause_of(CURLcode result, std::string_view what) {
      if (result == CURLE_OPERATION_TIMEDOUT) return http_error::cause::timeout;
      // A server's objection to our certificate has no code of its own, only the alert's name.
      const auto names = [&](std::string_view alert) {
        return what.find(alert) != std::string_view::npos;
      };
      const bool is_untrusted = result == CURLE_PEER_FAILED_VERIFICATION ||
                                result == CURLE_SSL_CACERT_BADFILE ||
                                result == CURLE_SSL_CERTPROBLEM || names("alert bad certificate") ||
                                names("alert certificate") || names("alert unknown ca");
      return is_untrusted ? http_error::cause::certificate : http_error::cause::connection;
    }

    static std::size_t collect_body(char* data, std::size_t /*one*/, std::size_t size,
                                    void* sink) try {
      const auto& [curl, into, reply] = *static_cast<body_sink*>(sink);
      if (into.empty() || curl->status() / 100 != 2) {
        reply->body.append(data, size);
      } else {
        if (size > into.size() - reply->delivered) return 0;
        std::memcpy(into.data() + reply->delivered, data, size);
        reply->delivered += size;
      }
      return size;
    } catch (const std::bad_alloc&) {
      return 0;
    }

    static std::size_t collect_header(char* data, std::size_t /*one*/, std::size_t size,
                                      void* headers) try {
      const std::string_view line{data, size};
      static_cast<std::vector<std::string>*>(headers)->emplace_back(
          line.substr(0, line.find_last_not_of(" \t\r\n") + 1));
      return size;
    } catch (const std::bad_alloc&) {
      return 0;
    }

    static curl_socket_t open_socket(void* /*data*/, curlsocktype /*use*/, curl_sockaddr* address) {
      return ::socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
    }

    std::array<char, CURL_ERROR_SIZE> problem_{};
    std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
  };

  using header_owner = std::unique_ptr<curl_slist, void (*)(curl_slist*)>;

  static header_owner header_list(const std::vector<std::string>& headers) {
    // The empty header saves a large body the round trip for "100 Continue".
    header_owner list{curl_slist_append(nullptr, "Expect:"), curl_slist_free_all};
    if (!list) throw std::bad_alloc{};
    for (const auto& header : headers) {
      if (!curl_slist_append(list.get(), header.c_str())) throw std::bad_alloc{};
    }
    return list;
  }

  std::unique_ptr<handle> take_handle() const {
    const std::scoped_lock lock{mutex_};
    if (idle_.empty()) return std::make_unique<handle>(credentials_);
    auto curl = std::move(idle_.back());
    idle_.pop_back();
    return curl;
  }

  http_credentials credentials_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<handle>> idle_;
};

}  // namespace stint::detail
