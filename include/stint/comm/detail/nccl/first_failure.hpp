#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <string>

#include <stint/core/error.hpp>

namespace stint::detail {

/// The failure of an NCCL family: the first exception, unless a `fatal_error` follows it. Any
/// thread may call.
class first_failure {
 public:
  explicit operator bool() const { return failed_; }

  void set(const std::exception_ptr& problem) noexcept {
    const std::scoped_lock lock{mutex_};
    try {
      std::rethrow_exception(problem);
    } catch (const fatal_error& fatal) {
      if (!fatal_) keep(problem, fatal.what());
      fatal_ = true;
    } catch (const std::exception& other) {
      if (!failed_) keep(problem, other.what());
    } catch (...) {
      if (!failed_) keep(problem, "an unknown exception");
    }
  }

  bool is_fatal() const { return fatal_; }

  std::string cause() const {
    const std::scoped_lock lock{mutex_};
    return cause_;
  }

  void throw_if_set() const {
    if (!failed_) return;
    const std::scoped_lock lock{mutex_};
    std::rethrow_exception(problem_);
  }

 private:
  void keep(const std::exception_ptr& problem, const char* cause) {
    problem_ = problem;
    cause_ = cause;
    failed_ = true;
  }

  mutable std::mutex mutex_;
  std::exception_ptr problem_;
  std::string cause_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> fatal_ = false;
};

}  // namespace stint::detail
