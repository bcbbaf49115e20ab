#pragma once

#include <concepts>
#include <sstream>
#include <string>
#include <vector>

#include <stint/core/environment.hpp>
#include <stint/core/error.hpp>
#include <stint/core/half.hpp>
#include <stint/core/time.hpp>

// What the features share for reading their options from variables, and for checking them.
namespace stint::detail {

/// Sets a field from the variable `STINT_` + `name`, if that is set.
struct option_reader {
  const environment& variables;

  template <class T>
  void operator()(const std::string& name, T& field) const {
    const auto variable = "STINT_" + name;
    if constexpr (std::same_as<T, std::string>) {
      field = variables.text(variable).value_or(field);
    } else if constexpr (std::same_as<T, std::vector<std::string>>) {
      std::istringstream text{variables.text(variable).value_or("")};
      for (std::string item; std::getline(text, item, ',');) field.push_back(item);
    } else if constexpr (std::same_as<T, bool>) {
      field = variables.number<int>(variable).value_or(field) != 0;
    } else if constexpr (std::same_as<T, seconds>) {
      field = seconds{variables.number<double>(variable).value_or(field.count())};
    } else {
      field = variables.number<T>(variable).value_or(field);
    }
  }
};

inline void require_option(bool holds, const std::string& otherwise) {
  if (!holds) throw config_error{otherwise};
}

inline bool is_between(double value, double least, double most) {
  return is_finite_double(value) && value >= least && value <= most;
}

}  // namespace stint::detail
