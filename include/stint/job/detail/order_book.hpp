#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/rollback.hpp>
#include <stint/core/event.hpp>
#include <stint/job/detail/order_desk.hpp>

namespace stint::detail {

/// The orders that outlast a job, as empty objects in the rendezvous. One listing tells a
/// generation all of them, so it needs the checkpoints' store only after a rollback.
class order_book {
 public:
  explicit order_book(any_store rendezvous) : store_{std::move(rendezvous)} {}

  std::vector<std::string> entries() const { return store_.list(folder); }

  static std::string quarantine_of(const std::string& host) {
    return escaped("quarantine-" + host);
  }

  /// It holds for the replacements of that launch's processes, and not for a later launch.
  static std::string stop_of(const std::string& launch) { return escaped("stop-" + launch); }

  static std::string rollback_after(const history& known) {
    return fmt::format("rollback-{:06}", known.files + 1);
  }

  bool is_quarantined(const std::string& host) const {
    return store_.size(key_below(folder, quarantine_of(host))).has_value();
  }

  void quarantine(const std::string& host) const {
    store_.create(key_below(folder, quarantine_of(host)), {});
  }

  void stop(const std::string& launch) const {
    store_.create(key_below(folder, stop_of(launch)), {});
  }

  void release(const std::string& host) const {
    store_.remove(key_below(folder, quarantine_of(host)));
  }

  /// The entry comes first: one without its turning point only costs a look at the history.
  void record_rollback(const any_store& checkpoints, history& past, turning_point point) const {
    store_.create(key_below(folder, rollback_after(past)), {});
    past.add(checkpoints, std::move(point));
  }

 private:
  static constexpr const char* folder = "orders";

  static std::string escaped(const std::string& text) {
    std::string name;
    for (const char c : text) {
      const auto code = static_cast<unsigned char>(c);
      const bool is_plain = std::isalnum(code) != 0 || c == '-' || c == '.' || c == '_';
      name += is_plain ? std::string{c} : fmt::format("={:02x}", code);
    }
    return name;
  }

  any_store store_;
};

inline event command_event(const char* name, const order& wish, std::int64_t generation,
                           std::int64_t step) {
  event news{"command", generation, {{"name", name}, {"by", wish.by}}};
  if (step >= 0) news.fields["step"] = step;
  if (!wish.host.empty()) news.fields["host"] = wish.host;
  if (wish.skip.begin < wish.skip.end) {
    news.fields["skip_begin"] = wish.skip.begin;
    news.fields["skip_end"] = wish.skip.end;
  }
  return news;
}

}  // namespace stint::detail
