#pragma once

#include <concepts>

/// Compiles only if its argument is of exactly the type `T`.
template <class T>
void gives(const std::same_as<T> auto& /*value*/) {}
