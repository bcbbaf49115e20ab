#pragma once

#include <fmt/core.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <map>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <stint/topology/detail/files/source.hpp>

namespace stint::detail::files {

inline constexpr std::size_t max_yaml_mebibytes = 4;

inline std::size_t line_of(const YAML::Mark& mark) {
  return static_cast<std::size_t>(std::max(mark.line, 0)) + 1;
}

/// Refuses a document that is too deep, or too large with its aliases written out.
class yaml_limits final : public YAML::EventHandler {
 public:
  explicit yaml_limits(const source& in) : in_{&in} {}

  void OnDocumentStart(const YAML::Mark& /*mark*/) override { ++documents_; }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& /*mark*/, YAML::anchor_t anchor) override { sizes_[anchor] = 1; }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!sizes_.contains(anchor)) in_->fail(line_of(mark), "an alias refers to what contains it");
    grow(mark, sizes_[anchor]);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& value) override {
    sizes_[anchor] = value.size() + 1;
    grow(mark, value.size() + 1);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.emplace_back(anchor, size_);
    grow(mark, 1);
    if (std::cmp_less_equal(open_.size(), max_nesting)) return;
    in_->fail(line_of(mark), fmt::format("is nested deeper than the limit of {}", max_nesting));
  }

  void OnSequenceEnd() override {
    sizes_[open_.back().first] = size_ - open_.back().second;
    open_.pop_back();
  }

  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value style) override {
    OnSequenceStart(mark, tag, anchor, style);
  }

  void OnMapEnd() override { OnSequenceEnd(); }

 private:
  void grow(const YAML::Mark& mark, std::size_t bytes) {
    if (documents_ > 1) in_->fail(line_of(mark), "a second document starts here; Slurm reads one");
    size_ += bytes;
    if (size_ <= max_yaml_mebibytes << 20U) return;
    in_->fail(line_of(mark), fmt::format("its aliases expand beyond the limit of {} MiB for YAML",
                                         max_yaml_mebibytes));
  }

  const source* in_;
  int documents_ = 0;
  std::size_t size_ = 0;
  std::vector<std::pair<YAML::anchor_t, std::size_t>> open_;
  std::map<YAML::anchor_t, std::size_t> sizes_;
};

inline YAML::Node parse_yaml(const source& in) try {
  limit_size(in.name(), in.text().size(), max_yaml_mebibytes, "YAML");
  const std::string text{in.text()};
  std::istringstream stream{text};
  YAML::Parser parser{stream};
  yaml_limits limits{in};
  if (parser.HandleNextDocument(limits)) parser.HandleNextDocument(limits);
  return YAML::Load(text);
} catch (const YAML::Exception& problem) {
  in.fail(line_of(problem.mark), "is not valid YAML: " + problem.msg);
}

}  // namespace stint::detail::files
