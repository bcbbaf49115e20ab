#pragma once

#include <set>

#include <stint/net/detail/endpoint.hpp>

namespace stint::detail {

/// Who, of a member and the branches of the tree around it, is in a declared section. Each
/// neighbour is told of all but itself, so the news fades when the section ends.
class section_flags {
 public:
  /// Whether anything changed.
  bool note(process_id source, bool excused) {
    return excused ? sources_.insert(source).second : sources_.erase(source) > 0;
  }

  void forget_all_but(process_id self) {
    std::erase_if(sources_, [&](process_id each) { return each != self; });
    told_.clear();
  }

  bool any() const { return !sources_.empty(); }

  bool is_news_to(process_id neighbour) const {
    return apart_from(neighbour) != told_.contains(neighbour);
  }

  bool tell(process_id neighbour) {
    told_.erase(neighbour);
    if (apart_from(neighbour)) told_.insert(neighbour);
    return apart_from(neighbour);
  }

 private:
  bool apart_from(process_id neighbour) const {
    return sources_.size() > sources_.count(neighbour);
  }

  std::set<process_id> sources_;
  std::set<process_id> told_;
};

}  // namespace stint::detail
