#include <algorithm>
#include <map>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/detail/host/engine.hpp>
#include <stint/comm/host.hpp>

namespace stint {

host::host(const bootstrap& setup, const cpu& /*device*/)
    : collectives{setup.rank, setup.size}, engine_{std::make_shared<detail::host_engine>(setup)} {}

host host::split(int color, int key) {
  std::vector<int> everybody(ranks());
  std::iota(everybody.begin(), everybody.end(), 0);
  const auto my_color = std::to_string(color) + " ";
  const auto requests = exchange_among(everybody, my_color + std::to_string(key));
  std::multimap<int, int> by_key;
  for (const int peer : everybody) {
    const auto& request = requests[static_cast<std::size_t>(peer)];
    if (request.starts_with(my_color))
      by_key.emplace(std::stoi(request.substr(my_color.size())), peer);
  }
  std::vector<int> members;
  members.reserve(by_key.size());
  for (const auto& [order, peer] : by_key) members.push_back(peer);
  return make_group(members, [&](const std::string& mine) {
    const auto all = exchange_among(everybody, mine);
    std::vector<std::string> texts;
    texts.reserve(members.size());
    for (const int peer : members) texts.push_back(all[static_cast<std::size_t>(peer)]);
    return texts;
  });
}

host host::split_among(const std::vector<int>& members) {
  for (const int each : members) checked(each);
  if (std::ranges::count(members, rank()) != 1)
    throw config_error{"the members of a new communicator must name the caller once"};
  return make_group(members,
                    [&](const std::string& mine) { return exchange_among(members, mine); });
}

host host::make_group(const std::vector<int>& members, text_exchange exchange) {
  auto setup = engine_->setup();
  setup.rank = static_cast<int>(std::ranges::find(members, rank()) - members.begin());
  setup.size = static_cast<int>(members.size());
  setup.exchange = std::move(exchange);
  // A group of one needs no exchange, but the other groups of a split need it to take part.
  if (setup.size == 1) setup.exchange({});
  host made{setup};
  engine_->calls().adopt(made.engine_->calls());
  return made;
}

std::vector<std::string> host::exchange_among(const std::vector<int>& members, std::string mine) {
  constexpr std::size_t width = 1024;
  mine.resize(width);
  std::string all(width * members.size(), '\0');
  operation request{{call_kind::all_gather, mine, all}};
  if (members.size() < ranks() || !std::ranges::is_sorted(members)) {
    request = {{call_kind::send_receive}};
    for (const int peer : members) {
      request.receives.push_back({view{all}.slice(width * request.sends.size(), width), peer});
      request.sends.push_back({mine, peer});
    }
  }
  engine_->calls().perform(engine_->calls().take_ticket(), [&] { engine_->perform(request); });
  wait();
  std::vector<std::string> texts;
  for (std::size_t at = 0; at < all.size(); at += width) texts.emplace_back(&all[at]);
  return texts;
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
