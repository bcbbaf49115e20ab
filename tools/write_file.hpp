#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <fstream>
#include <string>
#include <system_error>

#include <stint/core/error.hpp>

inline void write_file(const std::string& path, const std::string& text) {
  if (std::ofstream{path} << text << std::flush) return;
  throw stint::config_error{
      fmt::format("cannot write {}: {}", path, std::generic_category().message(errno))};
}
