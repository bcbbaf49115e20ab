#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include <stint/core/mesh.hpp>
#include <stint/core/view.hpp>
#include <stint/health/finding.hpp>

// What the rest of a job asks of the health and corruption components, without compiling them.
namespace stint::detail {

class generation_state;

/// How much a finding says against the hardware.
enum class certainty : std::uint8_t {
  observed,   ///< A sign of a fault, which other hosts may share.
  suspected,  ///< A wrong result that may be the program's. Its restart is not held against a node.
  proven,     ///< A wrong result that has followed the hardware.
};

class health_service {
 public:
  virtual ~health_service() = default;

  /// Puts a finding about this process to the policy, in the background. Any thread may call.
  virtual void report(finding sign) = 0;
  /// The same at once, for a wrong result of this process's.
  virtual void report_wrong_result(finding sign, certainty how_sure) = 0;
  /// The strongest remedy that has been chosen for this process, and why.
  virtual remedy verdict() const = 0;
  virtual std::string cause() const = 0;
};

/// As the calls of `generation` with these names.
class corruption_service {
 public:
  virtual ~corruption_service() = default;

  virtual void cross_check(generation_state& gen, const_view result) = 0;
  virtual bool blame_non_finite(generation_state& gen, position share,
                                const std::function<bool(position)>& is_finite) = 0;
};

}  // namespace stint::detail
