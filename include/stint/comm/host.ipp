#include <algorithm>
#include <array>
#include <vector>

#include <stint/comm/detail/host_engine.hpp>
#include <stint/comm/host.hpp>

namespace stint {

host::host(const bootstrap& setup, const cpu& /*device*/)
    : collectives{setup.rank, setup.size}, engine_{std::make_shared<detail::host_engine>(setup)} {}

host& host::operator=(host&& other) noexcept {
  const host previous{std::move(*this)};
  engine_ = std::move(other.engine_);
  collectives::operator=(other);
  return *this;
}

host::~host() {
  if (!engine_) return;
  engine_->abort();
  engine_->settle();
}

host host::split(int color, int key) {
  const auto gather = [this](const auto& mine) {
    std::vector<std::remove_cvref_t<decltype(mine)>> all(static_cast<std::size_t>(size()));
    engine_->perform({detail::call_kind::all_gather,
                      {&mine, sizeof mine, dtype::u8},
                      {all.data(), all.size() * sizeof mine, dtype::u8}},
                     engine_->take_ticket());
    wait();
    return all;
  };
  const std::array wish{color, key, rank()};
  auto group = gather(wish);
  std::erase_if(group, [&](const auto& other) { return other[0] != color; });
  std::ranges::sort(group);

  auto setup = engine_->setup();
  setup.rank = static_cast<int>(std::ranges::find(group, wish) - group.begin());
  setup.size = static_cast<int>(group.size());
  setup.exchange = [&](const std::string& mine) {
    std::array<char, 1024> padded{};
    mine.copy(padded.data(), padded.size() - 1);
    const auto all = gather(padded);
    std::vector<std::string> texts;
    texts.reserve(group.size());
    for (const auto& each : group)
      texts.emplace_back(all[static_cast<std::size_t>(each[2])].data());
    return texts;
  };
  // A group of one needs no exchange, but the other groups need it to take part in theirs.
  if (setup.size == 1) setup.exchange({});
  return host{setup};
}

void host::wait() {
  if (const auto failure = engine_->settle()) std::rethrow_exception(failure);
}

void host::abort() noexcept { engine_->abort(); }

void host::enqueue(const detail::call& request, cpu::stream& stream) {
  stream.enqueue([engine = engine_, request, ticket = engine_->take_ticket()] {
    engine->perform(request, ticket);
  });
}

}  // namespace stint
