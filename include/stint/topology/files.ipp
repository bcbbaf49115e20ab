#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/topology/detail/files/formats.hpp>
#include <stint/topology/detail/files/merge/merge.hpp>
#include <stint/topology/files.hpp>
#include <stint/topology/hostlist.hpp>
#include <stint/topology/models.hpp>

namespace stint::detail::files {

inline std::optional<topology::cluster> model_named(const std::string& argument) {
  std::string_view count = argument;
  const auto name = lowered(take_until(count, ':'));
  if (name != "gb200-nvl72" && name != "gb300-nvl72") return std::nullopt;
  const auto racks = contains(argument, ":") ? integer_in<int>(count) : 1;
  if (!racks) {
    throw config_error{fmt::format("{} is not a number of racks, as in {}:8", quote(count), name)};
  }
  return name == "gb200-nvl72" ? topology::gb200_nvl72(*racks) : topology::gb300_nvl72(*racks);
}

inline fragment read_file(const std::string& path) {
  return read_any_format(source{path, bytes_of_file(path)});
}

/// A file that exists is read, whatever else its name could mean.
inline fragment read_argument(const std::string& argument) {
  if (::access(argument.c_str(), F_OK) == 0) return read_file(argument);
  if (auto model = model_named(argument)) return {argument, origin::graph, std::move(*model)};
  std::string_view path = argument;
  const auto owners = take_until(path, '=');
  if (path.empty() || contains(owners, "/")) return read_file(argument);
  auto file = read_file(std::string{path});
  file.owners = topology::expand_hostlist(owners);
  sort_unique(file.owners);
  if (file.owners.empty() || file.content.hosts.size() != 1) {
    throw config_error{fmt::format(
        "{}: HOST=FILE takes at least one name and a file of one host; here are {} and {}",
        argument, file.owners.size(), file.content.hosts.size())};
  }
  return file;
}

}  // namespace stint::detail::files

namespace stint::topology {

STINT_INLINE cluster read_files(const std::vector<std::string>& paths) {
  auto distinct = paths;
  detail::files::sort_unique(distinct);
  std::vector<detail::files::fragment> files;
  files.reserve(distinct.size());
  for (const auto& each : distinct) files.push_back(detail::files::read_argument(each));
  return detail::files::merge(std::move(files));
}

STINT_INLINE cluster read_text(std::string_view text, const std::string& name) {
  using namespace detail::files;
  limit_size(name, text.size(), max_file_mebibytes, "a file");
  std::vector<fragment> files;
  files.push_back(read_any_format(source{name, std::string{text}}));
  return merge(std::move(files));
}

}  // namespace stint::topology
