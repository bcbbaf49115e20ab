#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include <stint/core/detail/posix.hpp>
#include <stint/core/environment.hpp>
#include <stint/store/detail/text.hpp>

namespace stint::detail {

/// Parses AWS's config or credentials file. A setting that is indented below `s3 =` is named
/// `s3.NAME`. Errors give the number of a line and never its text.
class aws_ini {
 public:
  using settings = std::map<std::string, std::string>;

  /// A file that is absent is empty.
  explicit aws_ini(std::string path) : path_{std::move(path)} {
    std::ifstream in{path_};
    if (!in && (errno == ENOENT || errno == ENOTDIR)) return;
    for (std::string line; std::getline(in, line);) take(line);
    if (!in.eof()) throw config_error{fmt::format("cannot read {}: {}", path_, errno_text())};
  }

  /// Null if there is none.
  const settings* section(const std::string& name) const {
    const auto found = sections_.find(name);
    return found == sections_.end() ? nullptr : &found->second;
  }

 private:
  void take(std::string_view line) {
    if (++line_number_ == 1 && line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
    require(line.find('\0') == std::string_view::npos, "is not UTF-8 text; save the file as such");
    const auto text = without_blanks(without_comment(line));
    if (text.empty()) return;
    require(text.find('\r') == std::string_view::npos, "has a carriage return in its middle");
    if (text.starts_with('[')) return begin_section(text);

    const auto equals = text.find_first_of("=:");
    require(equals != std::string_view::npos && equals > 0,
            "is neither `[profile]` nor `name = value`");
    require(!section_.empty(), "comes before any `[profile]`");
    std::string name{without_blanks(text.substr(0, equals))};
    for (auto& each : name) each = each >= 'A' && each <= 'Z' ? static_cast<char>(each + 32) : each;
    const auto value = without_blanks(text.substr(equals + 1));
    const auto indent = line.find_first_not_of(" \t");
    if (!parent_.empty() && indent > parent_indent_) {
      name = parent_ + name;
    } else {
      parent_ = value.empty() ? name + "." : "";
      parent_indent_ = indent;
    }
    sections_[section_][name] = without_quotes(value);
  }

  void begin_section(std::string_view text) {
    require(text.ends_with(']') && text.size() > 2, "is not a whole `[profile]`");
    const auto title = without_blanks(text.substr(1, text.size() - 2));
    const auto gap = std::min(title.find_first_of(" \t"), title.size());
    section_ = title.substr(0, gap);
    if (gap < title.size())
      section_.append(" ").append(without_quotes(without_blanks(title.substr(gap))));
    sections_[section_];
    parent_.clear();
  }

  static std::string_view without_comment(std::string_view line) {
    for (std::size_t at = 0; at < line.size(); ++at) {
      const bool follows_gap = at == 0 || line[at - 1] == ' ' || line[at - 1] == '\t';
      if (follows_gap && (line[at] == '#' || line[at] == ';')) return line.substr(0, at);
    }
    return line;
  }

  static std::string_view without_quotes(std::string_view text) {
    const bool is_quoted =
        text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'');
    return is_quoted ? text.substr(1, text.size() - 2) : text;
  }

  void require(bool holds, const char* otherwise) const {
    if (!holds) throw config_error{fmt::format("line {} of {} {}", line_number_, path_, otherwise)};
  }

  std::string path_;
  std::map<std::string, settings> sections_;
  int line_number_ = 0;
  std::string section_;
  std::string parent_;
  std::size_t parent_indent_ = 0;
};

/// The settings of `AWS_PROFILE`, from the credentials file and otherwise the config file.
class aws_profile {
 public:
  explicit aws_profile(const environment& variables)
      : name_{variables.text("AWS_PROFILE").value_or("default")} {
    const auto config_path = path_of(variables, "AWS_CONFIG_FILE", "config");
    const auto keys_path = path_of(variables, "AWS_SHARED_CREDENTIALS_FILE", "credentials");
    const aws_ini config{config_path};
    bool exists = add(aws_ini{keys_path}.section(name_));
    exists = add(config.section("profile " + name_)) || exists;
    if (name_ == "default") {
      add(config.section(name_));
    } else if (!exists) {
      throw config_error{
          fmt::format("AWS_PROFILE is '{0}', but there is no [{0}] in {1} and no "
                      "[profile {0}] in {2}",
                      name_, keys_path, config_path)};
    }
    if (const auto services = text("services")) {
      if (add(config.section("services " + *services))) return;
      throw config_error{fmt::format("there is no [services {}] in {}", *services, config_path)};
    }
  }

  const std::string& name() const { return name_; }

  std::optional<std::string> text(const std::string& setting) const {
    const auto found = settings_.find(setting);
    if (found == settings_.end() || found->second.empty()) return std::nullopt;
    return found->second;
  }

 private:
  static std::string path_of(const environment& variables, const char* variable, const char* file) {
    auto path = variables.text(variable).value_or(fmt::format("~/.aws/{}", file));
    if (!path.starts_with("~/")) return path;
    return variables.text("HOME").value_or("").append(path, 1);
  }

  bool add(const aws_ini::settings* section) {
    if (section != nullptr) settings_.insert(section->begin(), section->end());
    return section != nullptr;
  }

  std::string name_;
  aws_ini::settings settings_;
};

}  // namespace stint::detail
