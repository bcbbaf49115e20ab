#pragma once

#include <cstdint>
#include <string>

#include <stint/core/detail/random.hpp>
#include <stint/core/error.hpp>
#include <stint/store/directory.hpp>
#include <stint/store/store.hpp>

namespace stint {
namespace detail {

/// The scheme of a URL, such as `s3`. Empty for a path.
inline std::string scheme_of(const std::string& location) {
  const auto end = location.find("://");
  return end == std::string::npos ? std::string{} : location.substr(0, end);
}

/// Throws `config_error` if the store refuses writes. An outage is ignored, since it may end.
inline void try_writing(const any_store& store) try {
  const auto key = "probe-" + random_token();
  store.create(key, {});
  store.remove(key);
} catch (const storage_error&) {  // NOLINT(bugprone-empty-catch)
}

}  // namespace detail

/// What `open_store` verifies before it returns.
enum class store_check : std::uint8_t {
  none,
  exists,    ///< Only of a directory: a prefix is there even if it is empty.
  writable,  ///< It makes a directory that is missing.
};

/// Opens a path as a directory, and a URL by the opener of its scheme.
inline any_store open_store(const std::string& location, const store_openers& stores,
                            store_check check = store_check::none) {
  const auto scheme = detail::scheme_of(location);
  if (const auto colon = location.find(":/");
      scheme.empty() && stores.contains(location.substr(0, colon)) && colon != std::string::npos) {
    throw config_error{"'" + location + "' lacks a slash after its scheme"};
  }
  if (scheme.empty()) {
    if (check == store_check::exists) return directory_store::existing(location);
    if (check == store_check::writable) return directory_store::writable(location);
    return directory_store{location};
  }
  const auto opener = stores.find(scheme);
  if (opener == stores.end()) {
    throw config_error{"this program has no store for " + scheme +
                       ":// URLs; it would have to add one to options.stores"};
  }
  auto opened = opener->second(location);
  if (check == store_check::writable) detail::try_writing(opened);
  return opened;
}

}  // namespace stint
