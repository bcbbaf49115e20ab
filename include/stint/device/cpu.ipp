#include <cstring>
#include <utility>

#include <stint/core/detail/posix.hpp>
#include <stint/device/cpu.hpp>

namespace stint {

std::shared_ptr<std::byte> cpu::allocate(std::size_t bytes) {
  return detail::map_huge_pages(bytes);
}

std::shared_ptr<std::byte> cpu::allocate_host(std::size_t bytes) {
  auto pages = allocate(bytes);
  detail::touch({pages.get(), bytes});
  return pages;
}

registration cpu::pin(std::span<std::byte> pages) {
  detail::touch(pages);
  return {};
}

void cpu::copy(void* to, const void* from, std::size_t bytes, stream& on) {
  if (bytes > 0) on.enqueue([=] { std::memcpy(to, from, bytes); });
}

void cpu::event::record(stream& on) {
  if (on.is_idle() && !on.has_failed_) {
    passed_ = {};
    return;
  }
  auto reached = std::make_shared<std::promise<void>>();
  passed_ = reached->get_future();
  on.thread_.post(
      [reached, &on] { on.failure_ ? reached->set_exception(on.failure_) : reached->set_value(); });
}

void cpu::event::synchronize() const {
  if (passed_.valid()) passed_.get();
}

cpu::stream::stream(const cpu& /*device*/) {}
cpu::stream::~stream() = default;

void cpu::stream::enqueue(std::function<void()> task) {
  ++unfinished_;
  thread_.post([this, task = std::move(task)]() mutable {
    const auto problem = detail::exception_from(std::exchange(task, nullptr));
    if (problem && !has_failed_.exchange(true)) failure_ = problem;
    --unfinished_;
  });
}

void cpu::stream::wait(const event& point) {
  if (point.passed_.valid()) enqueue([point] { point.synchronize(); });
}

void cpu::stream::synchronize() {
  event end;
  end.record(*this);
  end.synchronize();
}

void cpu::stamp::record(stream& on) const {
  const auto note = [time = time_] { *time = detail::clock::now(); };
  on.is_idle() ? note() : on.enqueue(note);
}

}  // namespace stint
