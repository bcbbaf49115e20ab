#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include <stint/topology/describe.hpp>
#include <stint/topology/files.hpp>
#include <stint/topology/hostlist.hpp>
#include <stint/topology/models.hpp>

#include "support.hpp"

#define CHECK_REFUSED(words, ...) CHECK_FAILS(stint::config_error, words, __VA_ARGS__)

namespace test {

using names = std::vector<std::string>;

struct dice {
  std::mt19937 engine;

  int below(std::size_t end) { return static_cast<int>(engine() % end); }
  std::size_t index(std::size_t end) { return engine() % end; }
};

inline std::string sample_path(const std::string& name) { return STINT_SAMPLES "/" + name; }

inline std::string sample(const std::string& name) {
  std::ostringstream text;
  text << std::ifstream{sample_path(name)}.rdbuf();
  return text.str();
}

/// Every occurrence, of which there must be one.
inline std::string replaced(std::string text, const std::string& from, const std::string& to) {
  REQUIRE(text.find(from) != std::string::npos);
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

inline stint::topology::cluster parse(const std::string& text) {
  return stint::topology::read_text(text, "in");
}

inline names names_in(const stint::topology::cluster& whole) {
  names found;
  for (const auto& host : whole.hosts) found.push_back(host.name);
  return found;
}

inline const stint::topology::host& host_named(const stint::topology::cluster& whole,
                                               const std::string& name) {
  const auto found = std::ranges::find(whole.hosts, name, &stint::topology::host::name);
  REQUIRE(found != whole.hosts.end());
  return *found;
}

/// Writes a fabric as ibnetdiscover would print it.
class cabling {
 public:
  void cable(const std::string& a, const std::string& b) {
    switches_[a] += fmt::format("[1]\t\"S-{}\"[1]\t# \"{}\" lid 1 4xNDR\n", b, b);
    switches_[b] += fmt::format("[1]\t\"S-{}\"[1]\t# \"{}\" lid 1 4xNDR\n", a, a);
  }

  void plug(const std::string& description, const std::string& leaf) {
    const auto guid = adapters_.size() + 1;
    switches_[leaf] += fmt::format("[1]\t\"H-{:x}\"[1]({:x})\t# lid 1 4xNDR\n", guid, guid);
    adapters_.push_back(
        fmt::format("Ca\t1 \"H-{0:x}\"\t# \"{1}\"\n[1]({0:x})\t\"S-{2}\"[1]\t# lid 1 lmc 0 \"{2}\" "
                    "lid 1 4xNDR\n",
                    guid, description, leaf));
  }

  /// The records come in an order that depends on `seed`.
  std::string text(unsigned seed = 0) const {
    auto records = adapters_;
    for (const auto& [name, ports] : switches_) {
      records.push_back(fmt::format("Switch\t64 \"S-{0}\"\t# \"{0}\" lid 1\n{1}", name, ports));
    }
    std::ranges::shuffle(records, std::mt19937{seed});
    std::string all;
    for (const auto& each : records) all.append(each).append("\n");
    return all;
  }

 private:
  std::map<std::string, std::string> switches_;
  names adapters_;
};

}  // namespace test
