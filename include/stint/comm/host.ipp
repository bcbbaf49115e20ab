#include <map>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/detail/host/engine.hpp>
#include <stint/comm/host.hpp>

namespace stint {

host::host(const bootstrap& setup, const cpu& /*device*/)
    : collectives{setup.rank, setup.size}, engine_{std::make_shared<detail::host_engine>(setup)} {}

host host::split(int color, int key) {
  const auto exchange = [this](std::string mine) {
    constexpr std::size_t width = 1024;
    mine.resize(width);
    std::string all(width * ranks(), '\0');
    engine_->calls().perform(engine_->calls().take_ticket(),
                             [&] { engine_->perform({{call_kind::all_gather, mine, all}}); });
    wait();
    std::vector<std::string> texts;
    for (std::size_t at = 0; at < all.size(); at += width) texts.emplace_back(&all[at]);
    return texts;
  };
  const auto my_color = std::to_string(color) + " ";
  const auto requests = exchange(my_color + std::to_string(key));
  std::multimap<int, std::size_t> group;
  for (std::size_t peer = 0; peer < ranks(); ++peer) {
    if (!requests[peer].starts_with(my_color)) continue;
    group.emplace(std::stoi(requests[peer].substr(my_color.size())), peer);
  }

  auto setup = engine_->setup();
  setup.size = 0;
  for (const auto& [order, peer] : group) {
    if (static_cast<int>(peer) == rank()) setup.rank = setup.size;
    ++setup.size;
  }
  setup.exchange = [&](const std::string& mine) {
    const auto all = exchange(mine);
    std::vector<std::string> texts;
    texts.reserve(group.size());
    for (const auto& [order, peer] : group) texts.push_back(all[peer]);
    return texts;
  };
  // A group of one needs no exchange, but the other groups need it to take part in theirs.
  if (setup.size == 1) setup.exchange({});
  host made{setup};
  engine_->calls().adopt(made.engine_->calls());
  return made;
}

void host::wait() { engine_->calls().wait(); }

void host::wait(cpu::stream& stream) {
  stream.synchronize();
  engine_->calls().wait_for_family();
}

void host::abort() noexcept { engine_->calls().abort(); }

bool host::is_busy() const { return engine_->calls().is_busy(); }

void host::enqueue(operation request, cpu::stream& stream) {
  engine_->calls().enqueue(
      stream, [engine = engine_.get(), queued = std::move(request)] { engine->perform(queued); });
}

}  // namespace stint
