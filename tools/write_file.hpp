#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <fstream>
#include <functional>
#include <string>
#include <system_error>

#include <stint/core/error.hpp>

inline void write_file(const std::string& path, const std::function<void(std::ostream&)>& write) {
  std::ofstream out{path};
  if (out) write(out);
  if (out.flush()) return;
  throw stint::config_error{
      fmt::format("cannot write {}: {}", path, std::generic_category().message(errno))};
}

inline void write_file(const std::string& path, const std::string& text) {
  write_file(path, [&](std::ostream& out) { out << text; });
}
