#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <string>

#include <stint/core/event.hpp>
#include <stint/elastic/detail/membership/local_view.hpp>

namespace stint::detail {

/// The outputs of `protocol`. `protocol_runtime` and its subclasses implement them for a real
/// process, and the simulation for a simulated one. No call may block or call back into `protocol`.
class protocol_io {
 public:
  virtual ~protocol_io() = default;

  virtual void send(const endpoint& to, const message& content) = 0;
  /// Drops the link to a silent peer, so that the next message does not queue behind lost ones.
  virtual void disconnect(process_id peer) = 0;

  // Requests to the store. Each is answered later, by the matching input or by `on_store_error`.
  virtual void take_survey(const survey_request& request) = 0;
  virtual void try_claim(const claim& mine) = 0;
  virtual void try_seal(const member_list& members) = 0;
  virtual void record_finish(std::int64_t generation) = 0;
  /// Replaces the beat record. This request gets no answer.
  virtual void beat(const beat_record& record) = 0;

  // News for the training thread. The first says that this process has a rank in a new generation.
  virtual void generation_began(const local_view& view) = 0;
  /// Of the members that see a fault first-hand, usually just one `should_report` and should log
  /// it.
  virtual void ended(std::int64_t generation, const fault& why, bool should_report) = 0;
  /// The outcome of this process's vote; nothing if no survivor will ever act on that round.
  virtual void vote_decided(const std::optional<vote_set>& votes) = 0;
  /// Whether any member is in a declared section.
  virtual void section_changed(bool anybody) = 0;
  virtual void must_save(const save_request& request) = 0;
  virtual void finished() = 0;
  /// This process has left the job with an error.
  virtual void failed(const std::exception_ptr& why) = 0;
  /// This process has left the job and must be replaced. Its training thread may not be listening.
  virtual void must_restart(const std::string& why) = 0;

  virtual void report(event news) = 0;
};

}  // namespace stint::detail
