#pragma once

#include <set>

#include <stint/net/detail/endpoint.hpp>

namespace stint::detail {

/// Tells a member whether any rank is in a declared section, during which nobody counts as hung. It
/// has one flag for the member, and one for the part of the tree behind each neighbour. The flag
/// sent to a neighbour leaves out that neighbour's own, or the two would echo it for ever.
class section_flags {
 public:
  /// Returns whether the flag of `source` has changed.
  bool set(process_id source, bool in_section) {
    return in_section ? sources_.insert(source).second : sources_.erase(source) > 0;
  }

  void forget_all_but(process_id self) {
    std::erase_if(sources_, [&](process_id each) { return each != self; });
    sent_.clear();
  }

  bool any() const { return !sources_.empty(); }

  bool has_changed_for(process_id neighbour) const {
    return any_except(neighbour) != sent_.contains(neighbour);
  }

  bool flag_to_send(process_id neighbour) {
    sent_.erase(neighbour);
    if (any_except(neighbour)) sent_.insert(neighbour);
    return any_except(neighbour);
  }

 private:
  bool any_except(process_id neighbour) const {
    return sources_.size() > sources_.count(neighbour);
  }

  std::set<process_id> sources_;
  std::set<process_id> sent_;  ///< The neighbours that were last sent `true`.
};

}  // namespace stint::detail
