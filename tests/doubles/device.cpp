#include "device.hpp"

#include <unistd.h>

#include <mutex>
#include <optional>
#include <set>
#include <string>

#include <stint/core/detail/serial_executor.hpp>

#include "script.hpp"

namespace doubles {
namespace {

thread_local std::optional<int> chosen_device;

void make_context(const char* call) {
  static std::mutex mutex;
  static auto& contexts = *new std::set<int>;
  const std::scoped_lock lock{mutex};
  if (contexts.contains(current_device())) return;
  static bool has_default_context = false;
  has_default_context = has_default_context || !chosen_device;
  require(
      !has_default_context || contexts.empty(), call,
      "a thread that has chosen no device makes a context on GPU 0, beside that of another GPU");
  spend("CONTEXT_MS");
  contexts.insert(current_device());
}

bool is_fabric_down() {
  static const auto& file = *new std::string{setting("FABRIC")};
  return ::access(file.c_str(), F_OK) == 0;
}

}  // namespace

int current_device() { return chosen_device.value_or(0); }

void choose_device(int ordinal) {
  if (std::exchange(chosen_device, ordinal) != ordinal) make_context("cudaSetDevice");
}

void use_context(const char* call) {
  if (!chosen_device) make_context(call);
}

std::atomic<cudaError_t>& sticky_error() {
  static std::atomic<cudaError_t> status = cudaSuccess;
  return status;
}

bool join_fabric() {
  if (setting("FABRIC").empty()) return true;
  if (is_fabric_down()) return false;
  static std::once_flag joined;
  std::call_once(joined, [] {
    stint::detail::start_thread("gpu-fabric", [] {
      while (!is_fabric_down()) std::this_thread::sleep_for(std::chrono::milliseconds{2});
      note("poisoned");
      sticky_error() = contained_error;
    }).detach();
  });
  return true;
}

}  // namespace doubles
