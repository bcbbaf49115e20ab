#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/detail/random.hpp>
#include <stint/store/detail/bytes.hpp>
#include <stint/store/detail/etcd/cluster.hpp>
#include <stint/store/detail/etcd/layout.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// The operations of `etcd_store`, on the heads and chunks that layout.hpp describes. A head
/// changes only by compare-and-swap, so a repeated or late request changes nothing, unless the key
/// was absent then and is absent again. No old revision is read, so etcd may compact at any time.
class etcd_backend final : public erased::store_backend {
 public:
  etcd_backend(const etcd_url& url, http_credentials credentials, seconds timeout)
      : url_{url}, cluster_{url, std::move(credentials), timeout} {}

  bool create(key_in key, bytes_in bytes, readers who) const override {
    if (who == readers::owner) {
      throw config_error{"a secret is never kept in etcd, so " + locate(key) + " cannot be made"};
    }
    for (int tries = 0; tries < max_attempts; ++tries) {
      const auto id = random_token();
      if (const auto now = write(key, text_of(bytes), id, std::nullopt)) return now->creator == id;
    }
    fail_on_contention(key);
  }

  void replace(key_in key, bytes_in bytes) const override {
    auto seen = head_of(key);
    for (int tries = 0; tries < max_attempts; ++tries) {
      const auto id = random_token();
      auto now = write(key, text_of(bytes), id, seen);
      if (now && now->body == id) return;
      // If another replace or a remove came in between, this one counts as made just before it.
      if (seen && (!now || now->body != seen->body)) return;
      seen = std::move(now);
    }
    fail_on_contention(key);
  }

  void append(key_in key, bytes_in bytes) const override {
    auto seen = head_of(key);
    do {
      const auto chunk = bytes.first(std::min(bytes.size(), chunk_size));
      seen = append_chunk(key, text_of(chunk), std::move(seen));
      bytes = bytes.subspan(chunk.size());
    } while (!bytes.empty());
  }

  std::optional<std::size_t> read(key_in key, std::uint64_t offset,
                                  std::span<std::byte> into) const override {
    auto seen = head_of(key);
    for (int tries = 0; tries < max_attempts; ++tries) {
      if (!seen) return std::nullopt;
      const auto wanted = clipped(into, offset, seen->size);
      if (copy_out(key, *seen, offset, wanted)) return wanted.size();
      auto now = head_of(key);
      if (now && now->body == seen->body) throw damage_error{locate(key) + " has lost a chunk"};
      seen = std::move(now);
    }
    fail_on_contention(key);
  }

  std::optional<std::uint64_t> size(key_in key) const override {
    const auto head = head_of(key);
    return head ? std::optional{head->size} : std::nullopt;
  }

  std::vector<std::string> list(key_in key) const override {
    std::set<std::string> children;
    auto rest = names_of(key).heads_below();
    const auto folder = rest.first;
    for (bool more = true; more;) {
      const auto page = cluster_.get({rest, page_size, /*keys_only=*/true});
      for (const auto& each : page.entries) {
        const auto child = each.key.substr(0, each.key.find('/', folder.size()));
        if (child[folder.size()] != '.') children.insert(child.substr(folder.size()));
        // The next page starts after all that is below this child.
        rest.first = child == each.key ? etcd::key_range::only(child).end
                                       : etcd::key_range::starting_with(child + "/").end;
      }
      more = page.more;
    }
    return {children.begin(), children.end()};
  }

  /// The conditions keep a request that arrives late from removing what was made after the call.
  void remove(key_in key) const override {
    const auto names = names_of(key);
    const auto head = etcd::key_range::only(names.head());
    const auto below = names.heads_below();
    for (int tries = 0; tries < max_attempts; ++tries) {
      const auto now = cluster_.get({head, 1, /*keys_only=*/true}).revision;
      etcd::transaction change;
      change.if_none_newer(head, now).if_none_newer(below, now);
      change.erase(head).erase(below).erase(names.chunks_here_and_below());
      if (cluster_.commit(change).succeeded) return;
    }
    fail_on_contention(key);
  }

  std::string locate(key_in key) const override {
    return key.empty() ? url_.text : url_.text + "/" + key;
  }

 private:
  using maybe_head = std::optional<etcd_head>;

  static constexpr std::size_t bytes_in_head = 4096;
  /// By default etcd takes requests of 1.5 MiB, and some gateways pass replies of only 4 MiB.
  static constexpr std::size_t chunk_size = std::size_t{512} << 10U;
  static constexpr std::size_t read_window = 4 * chunk_size;
  static constexpr int page_size = 512;
  /// Each further try means that somebody else has changed the key.
  static constexpr int max_attempts = 32;

  etcd_names names_of(const std::string& key) const { return {url_.prefix, key}; }

  [[noreturn]] void fail_on_contention(const std::string& key) const {
    throw storage_error{locate(key) + " keeps changing"};
  }

  maybe_head head_of(const std::string& key) const {
    return head_in(cluster_.get({etcd::key_range::only(names_of(key).head())}), key);
  }

  maybe_head head_in(const etcd::reply& reply, const std::string& key) const {
    if (reply.entries.empty()) return std::nullopt;
    auto head = parse_head(reply.entries.front());
    if (!head) throw damage_error{locate(key) + " was not written by stint"};
    return head;
  }

  /// Puts `next` in the place of `seen`, along with `change`. Returns the head that is there then.
  maybe_head swap_head(const std::string& key, const maybe_head& seen, etcd_head next,
                       etcd::transaction change) const {
    const auto name = names_of(key).head();
    change.if_unchanged(name, seen ? seen->revision : 0).put(name, head_text(next)).else_get(name);
    const auto reply = cluster_.commit(change);
    if (!reply.succeeded) return head_in(reply, key);
    next.revision = reply.revision;
    return next;
  }

  /// Stores a whole new body, and swaps its head for `seen`. Returns the head that is there then.
  maybe_head write(const std::string& key, std::string_view bytes, const std::string& id,
                   const maybe_head& seen) const {
    const auto names = names_of(key);
    etcd::transaction change;
    for (auto start = bytes_in_head; start < bytes.size(); start += chunk_size) {
      const auto chunk = bytes.substr(start, chunk_size);
      const auto name = names.chunk(id, start + chunk.size());
      const auto stored = cluster_.commit(etcd::transaction{}.put(name, chunk));
      // Whatever erases one of these chunks erases the first too.
      if (start == bytes_in_head) change.if_unchanged(name, stored.revision);
    }
    // The old body goes, and so do those of writers that have died or that are about to lose.
    const auto all = names.chunks_of_any_body();
    const auto own = names.chunks_of(id);
    change.erase({all.first, own.first}).erase({own.end, all.end});
    etcd_head next{seen ? seen->creator : id, id, id, bytes.size(),
                   std::string{bytes.substr(0, bytes_in_head)}};
    auto now = swap_head(key, seen, std::move(next), std::move(change));
    if (bytes.size() > bytes_in_head && (!now || now->body != id)) {
      cluster_.commit(etcd::transaction{}.erase(own));
    }
    return now;
  }

  etcd_head append_chunk(const std::string& key, std::string_view chunk, maybe_head seen) const {
    for (int tries = 0; tries < max_attempts; ++tries) {
      const auto id = random_token();
      auto next = seen.value_or(etcd_head{id, id, id, 0, {}});
      next.writer = id;
      next.size += chunk.size();
      etcd::transaction change;
      if (!chunk.empty()) change.put(names_of(key).chunk(next.body, next.size), chunk);
      seen = swap_head(key, seen, std::move(next), std::move(change));
      if (seen && seen->writer == id) return *seen;
    }
    fail_on_contention(key);
  }

  /// Reads a range of a body. False if a chunk is missing, as after a concurrent replace.
  bool copy_out(const std::string& key, const etcd_head& head, std::uint64_t offset,
                std::span<std::byte> into) const {
    const auto take = [&](std::string_view part, std::uint64_t start) {
      if (offset < start || offset - start >= part.size()) return false;
      const auto copied =
          part.copy(reinterpret_cast<char*>(into.data()), into.size(), offset - start);
      offset += copied;
      into = into.subspan(copied);
      return true;
    };
    take(head.first_bytes, 0);
    const auto names = names_of(key);
    while (!into.empty()) {
      const auto reach = offset + std::min(into.size() + chunk_size, read_window);
      const auto page = cluster_.get(
          {{names.chunk(head.body, offset + 1), names.chunk(head.body, reach)}, page_size});
      if (page.entries.empty()) return false;
      for (const auto& each : page.entries) {
        if (into.empty()) break;
        if (!take(each.value, etcd_names::end_of(each.key) - each.value.size())) return false;
      }
    }
    return true;
  }

  etcd_url url_;
  etcd_cluster cluster_;
};

}  // namespace stint::detail
