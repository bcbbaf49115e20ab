#pragma once

#include <functional>
#include <optional>
#include <string>

namespace report {

struct document {
  std::string type;
  std::string body;
};

/// Answers GET requests at `ADDRESS:PORT` for ever, and says where on standard output. `find` gives
/// the document at a path.
void serve(const std::string& where,
           const std::function<std::optional<document>(const std::string& path)>& find);

}  // namespace report
