#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <stint/core/detail/json.hpp>
#include <stint/store/detail/openssl.hpp>

// The part of etcd's v3 API that the store uses, as its JSON gateway spells it: bytes in base64,
// 64-bit numbers as strings, and no field that has its default value.
namespace stint::detail::etcd {

/// The etcd keys from `first` up to but not including `end`.
struct key_range {
  std::string first;
  std::string end;

  static key_range only(const std::string& key) { return {key, key + '\0'}; }

  /// The last byte of `prefix` must be ASCII.
  static key_range starting_with(const std::string& prefix) {
    key_range result{prefix, prefix};
    ++result.end.back();
    return result;
  }

  std::string fields() const {
    return fmt::format(R"("key":"{}","range_end":"{}")", to_base64(first), to_base64(end));
  }
};

/// A read of a range of keys. It is linearizable, which is etcd's default.
struct range_request {
  key_range keys;
  int limit = 0;
  bool keys_only = false;

  std::string text() const {
    return fmt::format(R"({{{},"limit":{},"keys_only":{}}})", keys.fields(), limit, keys_only);
  }
};

/// Builds an atomic request: conditions, changes to make if they hold, and reads if they do not.
class transaction {
 public:
  /// Requires that the key was last modified at that revision. An absent key's revision is 0.
  transaction& if_unchanged(const std::string& key, std::int64_t revision) {
    return add(conditions_,
               fmt::format(R"({{"key":"{}","target":"MOD","result":"EQUAL","mod_revision":"{}"}})",
                           to_base64(key), revision));
  }

  /// Requires that none of the keys has been created since that revision.
  transaction& if_none_newer(const key_range& keys, std::int64_t revision) {
    return add(conditions_,
               fmt::format(R"({{{},"target":"CREATE","result":"LESS","create_revision":"{}"}})",
                           keys.fields(), revision + 1));
  }

  transaction& put(const std::string& key, std::string_view value) {
    return add(success_, fmt::format(R"({{"request_put":{{"key":"{}","value":"{}"}}}})",
                                     to_base64(key), to_base64(value)));
  }

  transaction& erase(const key_range& keys) {
    return add(success_, fmt::format(R"({{"request_delete_range":{{{}}}}})", keys.fields()));
  }

  transaction& else_get(const std::string& key) {
    return add(failure_, fmt::format(R"({{"request_range":{{"key":"{}"}}}})", to_base64(key)));
  }

  std::string text() const {
    return fmt::format(R"({{"compare":[{}],"success":[{}],"failure":[{}]}})", conditions_, success_,
                       failure_);
  }

 private:
  transaction& add(std::string& list, const std::string& item) {
    if (!list.empty()) list += ',';
    list += item;
    return *this;
  }

  std::string conditions_;
  std::string success_;
  std::string failure_;
};

struct entry {
  std::string key;
  std::string value;
  std::int64_t revision = 0;  ///< Of its last change.
};

/// The reply to a range request or a transaction.
struct reply {
  std::string cluster;
  std::int64_t revision = 0;
  bool succeeded = false;
  std::vector<entry> entries;
  bool more = false;

  /// Throws for a text that is not etcd's, so that `{}` cannot pass for an absent key.
  static reply parse(const std::string& text) {
    const auto whole = json::parse(text);
    reply result;
    whole.at("header").at("cluster_id").get_to(result.cluster);
    result.revision = number(whole.at("header").at("revision"));
    result.succeeded = whole.value("succeeded", false);
    result.take_range(whole);
    for (const auto& each : whole.value("responses", json::array())) {
      if (each.contains("response_range")) result.take_range(each.at("response_range"));
    }
    return result;
  }

 private:
  static std::int64_t number(const json& text) { return std::stoll(text.get<std::string>()); }

  void take_range(const json& range) {
    more = range.value("more", false);
    if (!range.contains("kvs")) return;
    for (const auto& each : range.at("kvs")) {
      entries.push_back({from_base64(each.at("key").get<std::string>()),
                         from_base64(each.value("value", "")), number(each.at("mod_revision"))});
    }
  }
};

/// The message in an error reply, whether etcd or a proxy in front of it sent the reply.
inline std::string error_message_in(const std::string& text) {
  const auto whole = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (const auto found = whole.find("message"); found != whole.end() && found->is_string()) {
    return found->get<std::string>();
  }
  return text.substr(0, std::min<std::size_t>(text.find_first_of("\r\n"), 200));
}

}  // namespace stint::detail::etcd
