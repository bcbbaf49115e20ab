#pragma once

// How tensors and exceptions pass between the languages.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <bit>
#include <cstdint>
#include <exception>
#include <string>
#include <tuple>

#include <stint/core/error.hpp>
#include <stint/core/printable.hpp>
#include <stint/core/view.hpp>

namespace binding {

namespace nb = nanobind;

/// For a call that may wait, or that a thread of the library's may wait for.
using without_gil = nb::call_guard<nb::gil_scoped_release>;

/// A contiguous tensor: its address, its number of elements, and its dtype's name in safetensors.
using elements = std::tuple<std::uintptr_t, std::size_t, std::string>;

inline stint::view view_of(const elements& tensor) {
  const auto& [address, count, name] = tensor;
  const auto type = stint::detail::dtype_named(name);
  if (!type) throw stint::config_error{"there is no dtype " + name};
  return {std::bit_cast<void*>(address), count, *type};
}

/// Calls `action` with each of the library's exceptions as a type, and its name in `stint.errors`,
/// until that gives true.
template <class Action>
bool any_error(Action action) {
  return action(std::type_identity<stint::regroup>{}, "Regroup") ||
         action(std::type_identity<stint::preempted>{}, "Preempted") ||
         action(std::type_identity<stint::config_error>{}, "ConfigError") ||
         action(std::type_identity<stint::storage_error>{}, "StorageError") ||
         action(std::type_identity<stint::damage_error>{}, "DamageError") ||
         action(std::type_identity<stint::fatal_error>{}, "FatalError") ||
         action(std::type_identity<stint::no_progress>{}, "NoProgressError") ||
         action(std::type_identity<stint::error>{}, "Error");
}

inline nb::object python_class(const char* name) {
  return nb::module_::import_("stint.errors").attr(name);
}

inline void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const stint::error& problem) {
      any_error([&]<class Error>(std::type_identity<Error>, const char* name) {
        if (dynamic_cast<const Error*>(&problem) == nullptr) return false;
        PyErr_SetString(python_class(name).ptr(), stint::printable(problem.what(), "\n").c_str());
        return true;
      });
    }
  });
}

/// Throws the library's own exception for a Python one that stands for it. Otherwise it returns.
inline void throw_if_librarys(nb::handle exception) {
  any_error([&]<class Error>(std::type_identity<Error>, const char* name) {
    if (nb::isinstance(exception, python_class(name))) throw Error{nb::str(exception).c_str()};
    return false;
  });
}

/// Calls a Python function on a thread that does not hold the GIL. The library tells its own
/// exceptions from the program's, so those become what they were.
template <class... Arguments>
void call(const nb::callable& function, Arguments&&... arguments) {
  const nb::gil_scoped_acquire gil;
  try {
    function(std::forward<Arguments>(arguments)...);
  } catch (const nb::python_error& problem) {
    throw_if_librarys(problem.value());
    throw;
  }
}

}  // namespace binding
