#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stint/store/store.hpp>

#include "object_table.hpp"
#include "rank_meter.hpp"

namespace scale {

/// Spaces requests evenly in modelled time, in whatever order the ranks really bring them.
class rate_limit {
 public:
  explicit rate_limit(int per_second) : slot_{nanoseconds{std::chrono::seconds{1}} / per_second} {}

  /// Takes the first free slot from `wanted` on, and gives when the request may begin.
  nanoseconds admit(nanoseconds wanted) {
    auto slot = wanted / slot_;
    const auto later = taken_.upper_bound(slot);
    auto run = later == taken_.begin() ? taken_.end() : std::prev(later);
    if (run == taken_.end() || run->second < slot) run = taken_.emplace(slot, slot).first;
    slot = run->second++;
    if (later != taken_.end() && later->first == run->second) {
      run->second = later->second;
      taken_.erase(later);
    }
    return std::max(wanted, slot * slot_);
  }

 private:
  nanoseconds slot_;
  std::map<std::int64_t, std::int64_t> taken_;  ///< Runs of slots: the first, and the next free.
};

/// A store in memory whose calls cost a rank, in modelled time, the requests that `s3_store` makes
/// of one S3 prefix: 25 ms and 100 MB/s each, 3,500 writes and 5,500 reads a second, and listings
/// and deletions in pages of 1,000. No request sees an object before its write has ended.
class modelled_s3 {
  using bytes_in = std::span<const std::byte>;

 public:
  /// One that `is_free` costs nothing.
  explicit modelled_s3(bool is_free = false) { bucket_->is_free = is_free; }

  bool create(const std::string& key, bytes_in bytes, stint::readers /*who*/) const {
    const bool is_shard = key.ends_with(".safetensors");
    auto* writer = rank_meter::current();
    if (writer != nullptr && !is_shard && !bucket_->is_free) writer->await_deliveries();
    call made{*bucket_};
    made.request(bucket_->writes, bytes.size());
    if (bucket_->objects.find(key) != nullptr) return false;
    bucket_->objects.put(key, bytes, made.now);
    if (is_shard) bucket_->last_shard = std::max(bucket_->last_shard, made.now);
    return true;
  }

  void replace(const std::string& key, bytes_in bytes) const {
    call made{*bucket_};
    made.request(bucket_->writes, bytes.size());
    bucket_->objects.put(key, bytes, made.now);
  }

  void append(const std::string& key, bytes_in bytes) const {
    std::vector<std::byte> whole(size(key).value_or(0));
    if (!whole.empty()) read(key, 0, whole);
    whole.insert(whole.end(), bytes.begin(), bytes.end());
    replace(key, whole);
  }

  std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                  std::span<std::byte> into) const {
    call made{*bucket_};
    const auto* found = made.find(key);
    const auto count = found != nullptr ? std::optional{found->read(offset, into)} : std::nullopt;
    made.request(bucket_->reads, count.value_or(0));
    return count;
  }

  std::optional<std::uint64_t> size(const std::string& key) const {
    call made{*bucket_};
    const auto* found = made.find(key);
    made.request(bucket_->reads, 0);
    return found != nullptr ? std::optional{found->size} : std::nullopt;
  }

  std::vector<std::string> list(const std::string& key) const {
    const auto names = [&] {
      call made{*bucket_};
      std::vector<std::string> found;
      std::size_t bytes = 0;
      for (const auto& [name, written] : bucket_->objects.list(key)) {
        made.now = std::max(made.now, written);
        bytes += found.emplace_back(name).size();
      }
      const auto pages = pages_for(found.size());
      for (std::size_t page = 0; page < pages; ++page) made.request(bucket_->reads, bytes / pages);
      return found;
    };
    // The caller frees the names, so they have to be counted as its memory.
    auto uncounted = names();
    auto counted = uncounted;
    const rank_meter::paused pause;
    uncounted = std::vector<std::string>{};
    return counted;
  }

  void remove(const std::string& key) const {
    call made{*bucket_};
    const auto below = bucket_->objects.remove(key);
    for (std::size_t page = 0; page < pages_for(below); ++page) {
      made.request(bucket_->reads, 0);
      if (below > 0) made.request(bucket_->writes, 0);
    }
    made.request(bucket_->writes, 0);
  }

  static std::string locate(const std::string& key) { return "s3://modelled/" + key; }

  /// When the write of the last shard ended.
  moment last_shard() const {
    const std::scoped_lock lock{bucket_->mutex};
    return bucket_->last_shard;
  }

 private:
  struct bucket {
    bool is_free = false;
    std::mutex mutex;
    object_table objects;
    rate_limit writes{3500};
    rate_limit reads{5500};
    moment last_shard;
  };

  /// One call of the store. It has the bucket to itself, and ends with the wait for its requests.
  class call {
    rank_meter::paused pause_;
    rank_meter* meter_;

   public:
    moment now = meter_ != nullptr ? meter_->now() : moment{};

    explicit call(bucket& of) : meter_{of.is_free ? nullptr : pause_.meter()}, bucket_{&of} {}
    call(const call&) = delete;
    call& operator=(const call&) = delete;

    ~call() {
      lock_.unlock();
      if (meter_ != nullptr) meter_->await(now);
    }

    const object_table::object* find(const std::string& key) {
      const auto* found = bucket_->objects.find(key);
      if (found != nullptr) now = std::max(now, found->written);
      return found;
    }

    void request(rate_limit& limit, std::size_t bytes) {
      if (meter_ == nullptr) return;
      const auto size = static_cast<std::int64_t>(bytes);
      now.time = limit.admit(now.time) + std::chrono::milliseconds{25} + nanoseconds{10 * size};
      ++now.store_requests;
      ++meter_->counts().store_requests;
      meter_->counts().store_bytes += size;
    }

   private:
    bucket* bucket_;
    std::unique_lock<std::mutex> lock_{bucket_->mutex};
  };

  static std::size_t pages_for(std::size_t names) {
    return std::max<std::size_t>((names + 999) / 1000, 1);
  }

  std::shared_ptr<bucket> bucket_ = std::make_shared<bucket>();
};

}  // namespace scale
