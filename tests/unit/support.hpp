#pragma once

#include <doctest/doctest.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <mutex>
#include <string>
#include <vector>

#include <stint/core/detail/random.hpp>
#include <stint/stint.hpp>
#include <stint/testing/detail/store_suite.hpp>

namespace test {

class scratch_dir {
 public:
  scratch_dir() { std::filesystem::create_directories(path_); }
  scratch_dir(const scratch_dir&) = delete;
  scratch_dir& operator=(const scratch_dir&) = delete;
  ~scratch_dir() { std::filesystem::remove_all(path_); }

  std::string path(const std::string& below = {}) const {
    return below.empty() ? path_ : path_ / below;
  }
  stint::directory_store store(const std::string& below = {}) const {
    return stint::directory_store{path(below)};
  }

 private:
  std::filesystem::path path_ =
      std::filesystem::temp_directory_path() / ("stint-test-" + stint::detail::random_token());
};

/// Runs `body(rank)` for all ranks at once, each on a thread, and rethrows the first failure.
inline void on_ranks(int size, const std::function<void(int)>& body) {
  stint::detail::on_threads(size, body);
}

/// What `action` throws, which must be an `Error`.
template <class Error>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& problem) {
    return problem.what();
  }
  return "nothing was thrown";
}

#define CHECK_FAILS(Error, words, ...) \
  CHECK(test::message_of<Error>([&] { __VA_ARGS__; }).c_str() == doctest::Contains{words})

inline void flip_byte(const std::string& path, std::uintmax_t offset) {
  std::fstream file{path, std::ios::in | std::ios::out | std::ios::binary};
  const int byte = file.seekg(static_cast<std::streamoff>(offset)).get();
  file.seekp(static_cast<std::streamoff>(offset)).put(static_cast<char>(byte ^ 1));
}

/// A real directory, with a hook that runs before each operation that changes it.
struct hooked_store : stint::directory_store {
  std::function<void(const std::string& key)> before_change;

  bool create(const std::string& key, std::span<const std::byte> bytes, stint::readers who) const {
    before_change(key);
    return directory_store::create(key, bytes, who);
  }

  bool create_streaming(const std::string& key, std::span<const std::byte> bytes,
                        const stint::arrival& await) const {
    before_change(key);
    return directory_store::create_streaming(key, bytes, await);
  }

  void remove(const std::string& key) const {
    before_change(key);
    directory_store::remove(key);
  }
};

class event_collector {
 public:
  stint::event_sink sink() {
    return [this](const stint::event& news) {
      const std::scoped_lock lock{mutex_};
      events_.push_back(news);
    };
  }

  std::vector<std::string> values_of(const std::string& field) {
    const std::scoped_lock lock{mutex_};
    std::vector<std::string> values;
    for (const auto& each : events_) {
      if (each.fields.contains(field)) values.push_back(each.text(field));
    }
    return values;
  }

 private:
  std::mutex mutex_;
  std::vector<stint::event> events_;
};

}  // namespace test
