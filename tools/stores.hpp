#pragma once

#include <stint/store/etcd.hpp>
#include <stint/store/open.hpp>
#include <stint/store/s3.hpp>

/// The stores that the command, the examples and the benchmarks know.
inline stint::store_openers known_stores() {
  stint::store_openers stores;
  stint::add_etcd(stores);
  stint::add_s3(stores);
  return stores;
}

inline stint::any_store open_existing(const std::string& location) {
  return stint::open_store(location, known_stores(), stint::store_check::exists);
}
