#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <string>

#include <stint/core/detail/json.hpp>
#include <stint/store/detail/etcd/cluster.hpp>
#include <stint/store/detail/etcd/messages.hpp>

// How the etcd store lays out an object: a small head, and chunks for the rest of its bytes. The
// object exists once its head does. A chunk never changes, and is named for its end offset.
//
//   PREFIX/KEY                       a line of JSON, and then the object's first bytes
//   PREFIX/.chunks/KEY/.BODY/END     the bytes before END
namespace stint::detail {

/// An object's metadata. By the random ids, a write whose reply was lost recognises its own work.
struct etcd_head {
  std::string creator;  ///< The write that made the key.
  std::string body;     ///< The last create or replace.
  std::string writer;   ///< The last write of any kind.
  std::uint64_t size = 0;
  std::string first_bytes;
  std::int64_t revision = 0;
};

template <class Io>
void fields(Io io, etcd_head& head) {
  io("creator", head.creator);
  io("body", head.body);
  io("writer", head.writer);
  io("size", head.size);
}

inline std::string head_text(const etcd_head& head) {
  return write_json(head) + '\n' + head.first_bytes;
}

/// Nothing if the entry is not a head.
inline std::optional<etcd_head> parse_head(const etcd::entry& stored) try {
  const auto line_end = stored.value.find('\n');
  if (line_end == std::string::npos) return std::nullopt;
  auto head = read_json<etcd_head>(stored.value.substr(0, line_end));
  head.first_bytes = stored.value.substr(line_end + 1);
  head.revision = stored.revision;
  return head;
} catch (const json::exception&) {
  return std::nullopt;
}

/// The names in etcd that belong to one key of the store, which may be the empty one.
class etcd_names {
 public:
  etcd_names(const std::string& prefix, const std::string& key)
      : head_{key.empty() ? prefix : prefix + "/" + key},
        chunks_{key.empty() ? prefix + "/.chunks/" : prefix + "/.chunks/" + key + "/"} {
    if (!key.empty() && !is_plain_path(key)) {
      throw config_error{"the key '" + key + "' has a name that is empty or starts with a dot"};
    }
  }

  const std::string& head() const { return head_; }
  etcd::key_range heads_below() const { return etcd::key_range::starting_with(head_ + "/"); }

  std::string chunk(const std::string& body, std::uint64_t end) const {
    return fmt::format("{}.{}/{:016x}", chunks_, body, end);
  }
  static std::uint64_t end_of(const std::string& chunk) {
    return leading_integer<std::uint64_t>(chunk.substr(chunk.rfind('/') + 1), 16);
  }

  etcd::key_range chunks_of(const std::string& body) const {
    return etcd::key_range::starting_with(chunks_ + "." + body + "/");
  }
  etcd::key_range chunks_of_any_body() const {
    return etcd::key_range::starting_with(chunks_ + ".");
  }
  etcd::key_range chunks_here_and_below() const { return etcd::key_range::starting_with(chunks_); }

 private:
  std::string head_;
  std::string chunks_;
};

}  // namespace stint::detail
