// s3_bench URL MIB: for each line of its input, uploads and downloads an object of that size, and
// prints the seconds that each took.
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include <stint/launch/guarded_main.hpp>
#include <stint/store/s3.hpp>

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    if (argc != 3) throw stint::config_error{"usage: s3_bench URL MIB"};
    const stint::s3_store store{argv[1]};
    std::vector<std::uint64_t> sent(std::stoul(argv[2]) << 17U);
    std::ranges::generate(sent, std::mt19937_64{});
    auto received = sent;
    for (std::string line; std::getline(std::cin, line);) {
      std::ranges::fill(received, 0);
      const auto upload = stint::detail::time_taken(
          [&] { store.create("object", std::as_bytes(std::span{sent})); });
      const auto download = stint::detail::time_taken(
          [&] { store.read("object", 0, std::as_writable_bytes(std::span{received})); });
      store.remove("object");
      if (received != sent) throw stint::error{"the download differs from the upload"};
      fmt::print("{} {}\n", upload.count(), download.count());
      std::fflush(stdout);
    }
  });
}
