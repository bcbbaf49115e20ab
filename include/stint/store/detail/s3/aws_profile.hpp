#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <fstream>
#include <map>
#include <string>
#include <string_view>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/core/environment.hpp>

// Reads AWS's config and credentials files.

namespace stint::detail::aws_profile {

/// A setting that is indented below `s3 =` is named `s3.NAME`.
using settings = std::map<std::string, std::string>;

inline std::string_view without_comment(std::string_view line) {
  for (std::size_t at = 0; at < line.size(); ++at) {
    const bool follows_gap = at == 0 || line[at - 1] == ' ' || line[at - 1] == '\t';
    if (follows_gap && (line[at] == '#' || line[at] == ';')) return line.substr(0, at);
  }
  return line;
}

inline std::string without_quotes(std::string_view text) {
  const bool is_quoted =
      text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'');
  return std::string{is_quoted ? text.substr(1, text.size() - 2) : text};
}

inline std::string section_named(std::string_view title) {
  const std::string kind{take_word(title)};
  return title.empty() ? kind : kind + " " + without_quotes(title);
}

/// A file that is absent has no sections. Errors give the number of a line and never its text.
inline std::map<std::string, settings> sections_in(const std::string& path) {
  std::ifstream in{path};
  if (!in && (errno == ENOENT || errno == ENOTDIR)) return {};
  std::map<std::string, settings> sections;
  std::string section;
  std::string parent;
  std::size_t parent_indent = 0;
  int number = 0;
  const auto require = [&](bool holds, const char* otherwise) {
    if (!holds) throw config_error{fmt::format("line {} of {} {}", number, path, otherwise)};
  };
  for (std::string line; std::getline(in, line);) {
    if (++number == 1 && line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
    require(line.find('\0') == npos, "is not UTF-8 text; save the file as such");
    const auto text = trimmed(without_comment(line));
    if (text.empty()) continue;
    require(!contains(text, "\r"), "has a carriage return in its middle");
    if (text.starts_with('[')) {
      require(text.ends_with(']') && text.size() > 2, "is not a whole `[profile]`");
      sections[section = section_named(text.substr(1, text.size() - 2))];
      parent.clear();
      continue;
    }
    const auto equals = text.find_first_of("=:");
    require(equals != npos && equals > 0, "is neither `[profile]` nor `name = value`");
    require(!section.empty(), "comes before any `[profile]`");
    const auto name = lowered(trimmed(text.substr(0, equals)));
    const auto value = trimmed(text.substr(equals + 1));
    const auto indent = line.find_first_not_of(" \t");
    const bool is_nested = !parent.empty() && indent > parent_indent;
    // A command's quotes are the shell's.
    sections[section][is_nested ? parent + name : name] =
        name == "credential_process" ? std::string{value} : without_quotes(value);
    if (is_nested) continue;
    parent = value.empty() ? name + "." : "";
    parent_indent = indent;
  }
  if (!in.eof()) throw config_error{fmt::format("cannot read {}: {}", path, errno_text())};
  return sections;
}

/// A profile's settings, from the credentials file and otherwise the config file.
inline environment read(const std::string& name, const environment& variables) {
  const auto path_of = [&](const char* variable, const char* otherwise) {
    auto path = variables.text(variable).value_or(otherwise);
    return path.starts_with("~/") ? variables.text("HOME").value_or("").append(path, 1) : path;
  };
  const auto config_path = path_of("AWS_CONFIG_FILE", "~/.aws/config");
  const auto keys_path = path_of("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
  auto config = sections_in(config_path);
  auto keys = sections_in(keys_path);
  if (name != "default" && !keys.contains(name) && !config.contains("profile " + name)) {
    throw config_error{fmt::format(
        "AWS_PROFILE is '{0}', but there is no [{0}] in {1} and no [profile {0}] in {2}", name,
        keys_path, config_path)};
  }
  environment profile;
  const auto add = [&](const settings& section) {
    for (const auto& [setting, value] : section) {
      if (!profile.variables().contains(setting)) profile.set(setting, value);
    }
  };
  add(keys[name]);
  add(config["profile " + name]);
  if (name == "default") add(config[name]);
  if (const auto services = profile.text("services")) {
    if (!config.contains("services " + *services)) {
      throw config_error{fmt::format("there is no [services {}] in {}", *services, config_path)};
    }
    add(config["services " + *services]);
  }
  return profile;
}

}  // namespace stint::detail::aws_profile
