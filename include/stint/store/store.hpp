#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace stint {

/// Who may read a new object. `owner` marks a secret, which not every store can keep.
enum class readers : std::uint8_t { anyone, owner };

/// A store holds the named objects that all of a job's processes share: checkpoints, events and
/// generation records. Keys are relative paths with `/`. Any thread may call, and calls block. A
/// call that fails throws `storage_error`; it never answers "absent".
template <class S>
concept store = requires(const S& s, const std::string& key, std::span<const std::byte> bytes,
                         std::span<std::byte> into, std::uint64_t offset) {
  /// Atomic and durable. False if the key already exists: of racing callers, exactly one wins.
  { s.create(key, bytes, readers::anyone) } -> std::same_as<bool>;
  /// Atomic, but need not be durable.
  s.replace(key, bytes);
  /// For keys with one writer. Need not be atomic or durable.
  s.append(key, bytes);
  /// The number of bytes read, which is short only at the end; nothing if the key is absent.
  { s.read(key, offset, into) } -> std::same_as<std::optional<std::size_t>>;
  { s.size(key) } -> std::same_as<std::optional<std::uint64_t>>;
  /// The sorted names directly below a key.
  { s.list(key) } -> std::same_as<std::vector<std::string>>;
  /// Removes a key and all below it, if there is any.
  s.remove(key);
  /// A path or URL to show to people.
  { s.locate(key) } -> std::same_as<std::string>;
};

/// Blocks until that many bytes at the start of a buffer are filled, as by a GPU's copy, or throws.
using arrival = std::function<void(std::size_t bytes)>;

/// A store that can begin to write an object while its bytes are still arriving.
template <class S>
concept streaming_store =
    store<S> && requires(const S& s, const std::string& key, std::span<const std::byte> bytes,
                         const arrival& await) {
      /// As `create`, but it calls `await` before it reads any part.
      { s.create_streaming(key, bytes, await) } -> std::same_as<bool>;
    };

/// Fills `into` with an object's bytes from `offset` on, or throws. It may block. Threads may ask
/// for any ranges at once, and for a range again, so the parts of an upload need not be kept.
using piece_maker = std::function<void(std::uint64_t offset, std::span<std::byte> into)>;

/// A store that can write an object which is never whole in memory.
template <class S>
concept piecewise_store = store<S> && requires(const S& s, const std::string& key,
                                               std::uint64_t size, const piece_maker& produce) {
  /// As `create`. If `produce` throws, so does this, and the key stays absent.
  { s.create_from(key, size, produce, readers::anyone) } -> std::same_as<bool>;
};

/// Identifies one version of an object. Versions with different bytes must differ here.
struct revision {
  std::uint64_t size = 0;
  std::string tag{};  ///< Such as an ETag.

  bool operator==(const revision&) const = default;
};

/// Asks the store for an object's revision as it is now. Nothing if the object is absent or its
/// revision cannot be told; a cache then reads past itself. Any thread may call.
using revision_source = std::function<std::optional<revision>(const std::string& key)>;

/// A store that tells a cache when its objects change.
template <class S>
concept revisioned_store = store<S> && requires(const S& s) {
  { s.revisions() } -> std::same_as<revision_source>;
};

/// A store that can find out cheaply, and before it matters, that writing to it will not work.
template <class S>
concept checkable_store = store<S> && requires(const S& s) {
  /// Throws `config_error` with the cause, or `storage_error` if that may pass.
  s.require_writable();
};

// A namespace of its own, so that argument-dependent lookup on a store finds nothing of `detail`.
namespace detail::erased {

/// The store concepts as virtual functions. The optional members have their fallbacks here.
struct store_backend {
  using bytes_in = std::span<const std::byte>;
  using key_in = const std::string&;

  virtual ~store_backend() = default;
  virtual bool create(key_in key, bytes_in bytes, readers who) const = 0;
  virtual bool create_streaming(key_in key, bytes_in bytes, const arrival& await) const {
    await(bytes.size());
    return create(key, bytes, readers::anyone);
  }
  virtual bool create_from(key_in key, std::uint64_t size, const piece_maker& produce,
                           readers who) const {
    std::vector<std::byte> whole(size);
    produce(0, whole);
    return create(key, whole, who);
  }
  virtual void replace(key_in key, bytes_in bytes) const = 0;
  virtual void append(key_in key, bytes_in bytes) const = 0;
  virtual std::optional<std::size_t> read(key_in key, std::uint64_t offset,
                                          std::span<std::byte> into) const = 0;
  virtual std::optional<std::uint64_t> size(key_in key) const = 0;
  virtual std::vector<std::string> list(key_in key) const = 0;
  virtual void remove(key_in key) const = 0;
  virtual std::string locate(key_in key) const = 0;
  virtual revision_source revisions() const { return {}; }
  virtual void require_writable() const {}
};

/// Makes a backend of any type that models `store`.
template <class S>
struct store_adapter final : store_backend {
  explicit store_adapter(S from) : wrapped{std::move(from)} {}
  bool create(key_in key, bytes_in bytes, readers who) const override {
    return wrapped.create(key, bytes, who);
  }
  bool create_streaming(key_in key, bytes_in bytes, const arrival& await) const override {
    if constexpr (streaming_store<S>) return wrapped.create_streaming(key, bytes, await);
    return store_backend::create_streaming(key, bytes, await);
  }
  bool create_from(key_in key, std::uint64_t size, const piece_maker& produce,
                   readers who) const override {
    if constexpr (piecewise_store<S>) return wrapped.create_from(key, size, produce, who);
    return store_backend::create_from(key, size, produce, who);
  }
  void replace(key_in key, bytes_in bytes) const override { wrapped.replace(key, bytes); }
  void append(key_in key, bytes_in bytes) const override { wrapped.append(key, bytes); }
  std::optional<std::size_t> read(key_in key, std::uint64_t offset,
                                  std::span<std::byte> into) const override {
    return wrapped.read(key, offset, into);
  }
  std::optional<std::uint64_t> size(key_in key) const override { return wrapped.size(key); }
  std::vector<std::string> list(key_in key) const override { return wrapped.list(key); }
  void remove(key_in key) const override { wrapped.remove(key); }
  std::string locate(key_in key) const override { return wrapped.locate(key); }
  revision_source revisions() const override {
    if constexpr (revisioned_store<S>) return wrapped.revisions();
    return {};
  }
  void require_writable() const override {
    if constexpr (checkable_store<S>) wrapped.require_writable();
  }

  S wrapped;
};

/// The public members of `any_store` and of the library's S3, etcd, caching and encrypting stores.
/// The concepts above say what each member promises. Copies share one backend.
class store_handle {
 public:
  bool create(const std::string& key, std::span<const std::byte> bytes,
              readers who = readers::anyone) const {
    return backend_->create(key, bytes, who);
  }
  /// A store that cannot stream waits for all the bytes first.
  bool create_streaming(const std::string& key, std::span<const std::byte> bytes,
                        const arrival& await) const {
    return backend_->create_streaming(key, bytes, await);
  }
  /// A store that cannot take pieces gathers them in memory first.
  bool create_from(const std::string& key, std::uint64_t size, const piece_maker& produce,
                   readers who = readers::anyone) const {
    return backend_->create_from(key, size, produce, who);
  }
  void replace(const std::string& key, std::span<const std::byte> bytes) const {
    backend_->replace(key, bytes);
  }
  void append(const std::string& key, std::span<const std::byte> bytes) const {
    backend_->append(key, bytes);
  }
  std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                  std::span<std::byte> into) const {
    return backend_->read(key, offset, into);
  }
  std::optional<std::uint64_t> size(const std::string& key) const { return backend_->size(key); }
  std::vector<std::string> list(const std::string& key) const { return backend_->list(key); }
  void remove(const std::string& key) const { backend_->remove(key); }
  std::string locate(const std::string& key) const { return backend_->locate(key); }
  /// Empty unless the store can tell its objects' revisions.
  revision_source revisions() const { return backend_->revisions(); }
  /// Does nothing for a store that has no such check.
  void require_writable() const { backend_->require_writable(); }

 protected:
  explicit store_handle(std::shared_ptr<const store_backend> of) : backend_{std::move(of)} {}
  const store_backend& backend() const { return *backend_; }

 private:
  std::shared_ptr<const store_backend> backend_;
};

}  // namespace detail::erased

/// Holds a store whose type is chosen at run time. Copies refer to the same store.
class any_store : public detail::erased::store_handle {
 public:
  template <class S>
    requires(!std::same_as<S, any_store>) && store<S>
  any_store(S wrapped)
      : store_handle{std::make_shared<detail::erased::store_adapter<S>>(std::move(wrapped))} {}
};

static_assert(streaming_store<any_store> && piecewise_store<any_store> &&
              revisioned_store<any_store> && checkable_store<any_store>);

/// For each URL scheme, the function that opens such a store. `open_store` looks here.
using store_openers = std::map<std::string, std::function<any_store(const std::string& url)>>;

namespace detail {

inline std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span{text});
}

/// Reads a whole object, or at most its last `limit` bytes. Nothing if the object is absent.
inline std::optional<std::string> read_text(const any_store& from, const std::string& key,
                                            std::uint64_t limit = UINT64_MAX) {
  const auto size = from.size(key);
  if (!size) return std::nullopt;
  std::string text(*size < limit ? *size : limit, '\0');
  const auto got = from.read(key, *size - text.size(), std::as_writable_bytes(std::span{text}));
  if (!got) return std::nullopt;
  text.resize(*got);
  return text;
}

/// `create` for contents that no other caller could have written. A store that retries a request
/// can tell the winner that it lost, so a loss is checked by reading the object back.
inline bool create_or_recognize(const any_store& in, const std::string& key,
                                std::string_view unique) {
  return in.create(key, bytes_of(unique)) || read_text(in, key) == unique;
}

}  // namespace detail
}  // namespace stint
