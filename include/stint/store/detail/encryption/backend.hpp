#pragma once

#include <fmt/core.h>

#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/store/detail/cache/scope.hpp>
#include <stint/store/detail/encryption/keyring.hpp>
#include <stint/store/detail/encryption/sealed_log.hpp>
#include <stint/store/detail/encryption/sealed_object.hpp>

namespace stint::detail {

/// The operations of `encrypted_store`. An object that is written whole is a `sealed_object`, and
/// one that is appended to is a `sealed_log`. Any thread may call.
class encrypted_backend final : public erased::store_backend {
 public:
  encrypted_backend(any_store inner, keyring::wrapper_list wrappers)
      : inner_{std::move(inner)}, keys_{inner_, std::move(wrappers)} {}

  std::size_t rewrap() const { return keys_.rewrap_all(); }

  void require_writable() const override {
    cache_scope::refuse_to_decrypt(locate(""));
    inner_.require_writable();
    keys_.require_working_wrapper();
  }

  bool create(key_in key, bytes_in bytes, readers who) const override {
    return create_sealed(key, bytes, {}, who);
  }

  bool create_streaming(key_in key, bytes_in bytes, const arrival& await) const override {
    return create_sealed(key, bytes, await, readers::anyone);
  }

  void replace(key_in key, bytes_in bytes) const override {
    require_user_key(key);
    byte_string stored(sealed_object::stored_size(bytes.size()));
    sealed_object::produce(new_envelope(key, object_kind::sealed, bytes.size()), bytes, {}, 0,
                           stored);
    inner_.replace(key, stored);
  }

  void append(key_in key, bytes_in bytes) const override {
    require_user_key(key);
    const auto header = object_header::read(inner_, key);
    if (!header) {
      // By `create`, so that neither a reader nor a crash finds the log without its header.
      const auto stored = new_log(key, bytes);
      if (!inner_.create(key, stored)) inner_.replace(key, stored);
      return;
    }
    const auto object = open(key, *header);
    const auto end = header->kind == object_kind::log ? clean_end(key, object) : std::nullopt;
    if (!end) return rewrite_as_log(key, bytes);
    byte_string records;
    sealed_log::add_records(object, end->plain, bytes, records);
    inner_.append(key, records);
    log_ends_.keep(key, {*header, {end->plain + bytes.size(), end->stored + records.size()}});
  }

  std::optional<std::size_t> read(key_in key, std::uint64_t offset,
                                  std::span<std::byte> into) const override {
    cache_scope::refuse_to_decrypt(locate(""));
    require_user_key(key);
    if (const auto got = read_with_cached_header(key, offset, into)) return got;
    return with_header(key, [&](const object_header& header) -> std::optional<std::uint64_t> {
      auto object = open(key, header);
      if (header.kind == object_kind::log) {
        return clipped(into, offset, read_log(key, object, offset, into).plain).size();
      }
      const auto stored = inner_.size(key);
      if (!stored) return std::nullopt;
      sealed_object::require_size(object, *stored, inner_.locate(key));
      const auto part = clipped(into, offset, header.length);
      if (!sealed_object::read(inner_, key, object, buffers_, offset, part)) return std::nullopt;
      opened_.keep(key, std::move(object));
      return part.size();
    });
  }

  std::optional<std::uint64_t> size(key_in key) const override {
    require_user_key(key);
    opened_.forget(key);
    std::uint64_t claimed = 0;
    try {
      return with_header(key, [&](const object_header& header) {
        claimed = header.length;
        const auto object = open(key, header);
        return header.kind == object_kind::log ? read_log(key, object, 0, {}).plain : claimed;
      });
    } catch (const damage_error&) {
      // Callers ask this to learn what exists, and expect to hear of damage when they read.
      const auto stored = inner_.size(key);
      return stored && claimed > 0 && claimed < *stored ? claimed : stored;
    }
  }

  std::vector<std::string> list(key_in key) const override {
    require_user_key(key);
    auto names = inner_.list(key);
    const auto folder = key.empty() ? key : key + '/';
    std::erase_if(names, [&](key_in name) { return keyed_name{folder + name}.is_reserved(); });
    return names;
  }

  void remove(key_in key) const override {
    require_user_key(key);
    inner_.remove(key);
  }

  std::string locate(key_in key) const override { return inner_.locate(key); }

 private:
  struct log_end {
    object_header header;
    sealed_log::extent end;
  };

  void require_user_key(key_in key) const {
    if (!keyed_name{key}.is_reserved()) return;
    throw config_error{fmt::format("{} is where the data keys are kept", locate(key))};
  }

  bool create_sealed(key_in key, bytes_in bytes, const arrival& await, readers who) const {
    require_user_key(key);
    const auto object = new_envelope(key, object_kind::sealed, bytes.size());
    // The inner store may produce on several threads, for which `await` need not be made.
    std::mutex waiting;
    std::size_t arrived = 0;
    const arrival await_serially = [&](std::size_t count) {
      const std::scoped_lock lock{waiting};
      if (!await || count <= arrived) return;
      await(count);
      arrived = count;
    };
    const auto produce = [&](std::uint64_t offset, std::span<std::byte> into) {
      sealed_object::produce(object, bytes, await_serially, offset, into);
    };
    return inner_.create_from(key, sealed_object::stored_size(bytes.size()), produce, who);
  }

  envelope new_envelope(key_in key, object_kind kind, std::uint64_t length) const {
    const keyed_name where{key};
    return envelope::make(*keys_.for_writing(where.folder), where.name, kind, length);
  }

  envelope open(key_in key, const object_header& header) const {
    const keyed_name where{key};
    const auto place = inner_.locate(key);
    if (header.magic != object_header::own_magic) {
      if (keys_.current(where.folder)) {
        throw damage_error{fmt::format("{} is not encrypted, or its start was altered", place)};
      }
      throw config_error{fmt::format(
          "{} is not encrypted, nor is its folder; read it without a key, or use a new folder",
          place)};
    }
    header.require_readable(place);
    const auto parent = keys_.for_reading(where.folder, header.id_of_key());
    if (!parent) {
      throw damage_error{fmt::format("{} has lost its data key, {}", place,
                                     inner_.locate(where.folder + data_keys_name))};
    }
    return envelope::open(*parent, where.name, header, place);
  }

  /// Calls `use` with the header, and again if the object was replaced and so only looked damaged.
  template <class Use>
  std::optional<std::uint64_t> with_header(key_in key, Use use) const {
    auto header = object_header::read(inner_, key);
    for (int attempt = 0; header && attempt < 1000; ++attempt) {
      try {
        return use(*header);
      } catch (const damage_error&) {
        const auto before = std::exchange(header, object_header::read(inner_, key));
        if (before == header) throw;
      }
    }
    if (!header) return std::nullopt;
    throw storage_error{fmt::format("{} is replaced faster than it is read", inner_.locate(key))};
  }

  /// Saves the request for the header. Chunks that the cached key opens are of the cached version.
  std::optional<std::size_t> read_with_cached_header(key_in key, std::uint64_t offset,
                                                     std::span<std::byte> into) const try {
    const auto object = opened_.find(key);
    if (!object) return std::nullopt;
    const auto part = clipped(into, offset, object->header().length);
    if (part.empty() || !sealed_object::read(inner_, key, *object, buffers_, offset, part)) {
      return std::nullopt;
    }
    return part.size();
  } catch (const damage_error&) {
    return std::nullopt;
  }

  sealed_log::extent read_log(key_in key, const envelope& log, std::uint64_t offset,
                              std::span<std::byte> into) const {
    const auto end = sealed_log::reader{inner_, key, log}.read(offset, into);
    // Unlike a sealed object, a log that was replaced under its reader may just seem to end.
    if (object_header::read(inner_, key) == log.header()) return end;
    throw damage_error{fmt::format("{} changed while it was read", inner_.locate(key))};
  }

  /// Where the log ends. Nothing if a failed append has left part of a record.
  std::optional<sealed_log::extent> clean_end(key_in key, const envelope& log) const {
    const auto stored = inner_.size(key);
    const auto known = log_ends_.find(key);
    if (known && known->header == log.header() && known->end.stored == stored) return known->end;
    const auto end = read_log(key, log, 0, {});
    return end.stored == stored ? std::optional{end} : std::nullopt;
  }

  byte_string new_log(key_in key, bytes_in bytes) const {
    const auto log = new_envelope(key, object_kind::log, 0);
    const auto header = log.header().bytes();
    byte_string stored(header.begin(), header.end());
    sealed_log::add_records(log, 0, bytes, stored);
    log_ends_.keep(key, {log.header(), {bytes.size(), stored.size()}});
    return stored;
  }

  void rewrite_as_log(key_in key, bytes_in more) const {
    byte_string all(size(key).value_or(0));
    all.resize(read(key, 0, all).value_or(0));
    all.insert(all.end(), more.begin(), more.end());
    inner_.replace(key, new_log(key, all));
  }

  any_store inner_;
  mutable keyring keys_;
  mutable lru_cache<envelope> opened_{256};
  mutable lru_cache<log_end> log_ends_{64};
  mutable buffer_pool buffers_;
};

}  // namespace stint::detail
