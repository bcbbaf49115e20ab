#include <fmt/core.h>
#include <linux/fs.h>
#include <sys/ioctl.h>

#include <mutex>
#include <utility>

#include <stint/store/cached.hpp>
#include <stint/store/detail/cache/folder.hpp>
#include <stint/store/detail/cache/scope.hpp>
#include <stint/store/detail/directory/files.hpp>

namespace stint {
namespace detail {

/// Serves the reads of a `cached_store` and its copies. A block is named for its object's location
/// and revision, so nothing is invalidated: the blocks of an old revision just age out.
class cached_reader {
 public:
  cached_reader(any_store inner, cache_options options)
      : inner_{std::move(inner)}, options_{std::move(options)} {}

  std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                  std::span<std::byte> into) {
    if (const auto now = options_.revisions(key); now && now->size >= options_.smallest) {
      const auto part = clipped(into, offset, now->size);
      if (!part.empty() && read_blocks(key, *now, offset, part)) return part.size();
    }
    const auto got = read_inner(key, offset, into);
    count(&cache_statistics::bypassed_bytes, got.value_or(0));
    return got;
  }

  cache_statistics statistics() const {
    const std::scoped_lock lock{mutex_};
    return statistics_;
  }

 private:
  std::optional<std::size_t> read_inner(const std::string& key, std::uint64_t offset,
                                        std::span<std::byte> into) const {
    const cache_scope scope;
    return inner_.read(key, offset, into);
  }

  /// False if the object changes meanwhile, or the cache fails.
  bool read_blocks(const std::string& key, const revision& version, std::uint64_t offset,
                   std::span<std::byte> into) try {
    cache_folder folder{options_.folder, options_.capacity, lock_timeout()};
    const auto unit = options_.block_bytes;
    const auto object = name_of(key, version);
    const auto end = offset + into.size();
    for (auto start = offset / unit * unit; start < end; start += unit) {
      const cache_block block{fmt::format("{}-{}", object, start / unit), start,
                              std::min(unit, version.size - start)};
      if (!folder.read(block, offset, into)) {
        const auto claim = folder.claim(block);
        if (!folder.read(block, offset, into)) {
          if (!fetch(key, version, folder, block, offset, into)) return false;
          continue;
        }
      }
      count(&cache_statistics::hit_bytes,
            std::min(end, start + block.size) - std::max(offset, start));
    }
    return true;
  } catch (const cache_problem& problem) {
    const std::scoped_lock lock{mutex_};
    statistics_.last_problem = problem.what();
    if (dynamic_cast<const cache_busy*>(&problem) != nullptr && clock::now() >= wait_again_at_) {
      wait_again_at_ = deadline_after(10 * options_.patience);
    }
    return false;
  }

  bool fetch(const std::string& key, const revision& version, cache_folder& folder,
             const cache_block& block, std::uint64_t offset, std::span<std::byte> into) {
    const auto file = folder.allocate(block);
    bool filled = false;
    const scope_exit tidy{[&] {
      if (!filled) folder.discard(block);
    }};
    const auto pages = map_huge_pages(block.size);
    const std::span bytes{pages.get(), block.size};
    if (read_inner(key, block.start, bytes) != block.size) return false;
    count(&cache_statistics::fetched_bytes, block.size);
    if (options_.revisions(key) != version) return false;
    folder.write(block, file, bytes);
    copy_overlap(bytes, block.start, into, offset);
    filled = true;
    return true;
  }

  std::string name_of(const std::string& key, const revision& version) const {
    const auto identity = fmt::format("1 {} {} {} {}{}", options_.block_bytes, version.size,
                                      version.tag.size(), version.tag, inner_.locate(key));
    const auto hash = XXH3_128bits(identity.data(), identity.size());
    return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
  }

  /// Zero for a while after a lock has timed out, or a frozen process would delay every read.
  seconds lock_timeout() const {
    const std::scoped_lock lock{mutex_};
    return clock::now() < wait_again_at_ ? seconds{} : options_.patience;
  }

  void count(std::uint64_t cache_statistics::* counter, std::uint64_t bytes) {
    const std::scoped_lock lock{mutex_};
    statistics_.*counter += bytes;
  }

  any_store inner_;
  cache_options options_;
  mutable std::mutex mutex_;
  cache_statistics statistics_;
  instant wait_again_at_;
};

/// A file's revision tag. A new file can reuse an inode within one tick of the file system's clock,
/// and only the inode's generation shows that. Without one, a file has no tag until the tick ends.
inline std::optional<std::string> tag_of_file(const std::string& path) {
  constexpr double coarsest_tick = 2;
  const file_reader file{path};  // Unlike stat, this makes an NFS client ask the server.
  struct stat status{};
  if (!file.exists() || ::fstat(file.fd(), &status) != 0 || !S_ISREG(status.st_mode)) {
    return std::nullopt;
  }
  long generation = 0;
  if ((::ioctl(file.fd(), FS_IOC_GETVERSION, &generation) != 0 || generation == 0) &&
      unix_time() < static_cast<double>(status.st_ctim.tv_sec) + 1 + coarsest_tick) {
    return std::nullopt;
  }
  return fmt::format("{} {} {} {} {}.{} {}.{}", status.st_dev, status.st_ino, generation,
                     status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                     status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

inline std::optional<revision> revision_with(std::optional<std::string> tag, const any_store& in,
                                             const std::string& key) {
  const auto size = tag ? in.size(key) : std::nullopt;
  if (!size) return std::nullopt;
  return revision{*size, *std::move(tag)};
}

}  // namespace detail

revision_source file_revisions(any_store files) {
  if (!files.locate("").starts_with('/')) {
    throw config_error{
        fmt::format("{} is no directory, so a cache cannot tell when its objects change; set "
                    "cache_options::revisions",
                    files.locate(""))};
  }
  return [files = std::move(files)](const std::string& key) {
    return detail::revision_with(detail::tag_of_file(files.locate(key)), files, key);
  };
}

revision_source manifest_revisions(any_store run) {
  return [run = std::move(run)](const std::string& key) -> std::optional<revision> {
    const auto manifest = key.substr(0, key.rfind('/') + 1) + "manifest.json";
    if (key != manifest && !key.ends_with(".safetensors")) return std::nullopt;
    std::string start(128, '\0');
    const auto got = run.read(manifest, 0, std::as_writable_bytes(std::span{start}));
    if (!got) return std::nullopt;
    return detail::revision_with(start.substr(0, *got), run, key);
  };
}

cached_store::cached_store(any_store inner, cache_options options) : store_handle{inner} {
  if (options.folder.empty()) throw config_error{"a cache needs a folder on a local disk"};
  if (options.block_bytes == 0 || options.block_bytes > options.capacity ||
      detail::cache_folder::space_for(options.block_bytes) > options.capacity) {
    throw config_error{fmt::format(
        "a cache of {} bytes cannot hold blocks of {}; raise its capacity or change block_bytes",
        options.capacity, options.block_bytes)};
  }
  if (!(options.patience >= seconds{} && options.patience < std::chrono::years{1})) {
    throw config_error{fmt::format("a cache's patience must be finite and not negative, not {:g} s",
                                   options.patience.count())};
  }
  options.folder = std::filesystem::absolute(options.folder).string();
  if (!options.revisions) options.revisions = inner.revisions();
  if (!options.revisions) options.revisions = file_revisions(inner);
  reader_ = std::make_shared<detail::cached_reader>(std::move(inner), std::move(options));
}

cache_statistics cached_store::statistics() const { return reader_->statistics(); }

void cached_store::require_writable() const {
  const detail::cache_scope scope;
  store_handle::require_writable();
}

std::optional<std::size_t> cached_store::read(const std::string& key, std::uint64_t offset,
                                              std::span<std::byte> into) const {
  return reader_->read(key, offset, into);
}

}  // namespace stint
