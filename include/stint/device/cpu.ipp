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
  queue_ = on.queue_;
  position_ = queue_->end();
  if (!passed()) queue_->wake();
}

void cpu::event::synchronize() const {
  if (queue_) queue_->await(position_);
}

cpu::stream::stream(const cpu& /*device*/) : queue_{std::make_shared<detail::stream_queue>()} {}
cpu::stream::~stream() { queue_->close(); }

void cpu::stream::enqueue(std::function<void()> task) { queue_->push(std::move(task)); }

void cpu::stream::wait(const event& point) {
  if (!point.queue_ || point.queue_ == queue_ || point.queue_->has_succeeded(point.position_))
    return;
  enqueue([point] { point.synchronize(); });
}

void cpu::stream::synchronize() {
  const auto end = queue_->end();
  queue_->help();
  queue_->await(end);
}

void cpu::stamp::record(stream& on) const {
  const auto note = [time = time_] { *time = detail::clock::now(); };
  on.queue_->has_passed(on.queue_->end()) ? note() : on.queue_->push_portable(note);
}

}  // namespace stint
