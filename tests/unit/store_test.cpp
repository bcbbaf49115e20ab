#include "store_conformance.hpp"

using stint::detail::bytes_of;
using stint::detail::read_text;

TEST_SUITE_BEGIN("store");

TEST_CASE_TEMPLATE_INVOKE(store_conformance, test::scratch_dir);

TEST_CASE("no draft stays behind, whether its create wins or loses") {
  const test::scratch_dir dir;
  CHECK(dir.store().create("key", bytes_of("first")));
  CHECK_FALSE(dir.store().create("key", bytes_of("second")));
  CHECK(std::ranges::distance(std::filesystem::directory_iterator{dir.path()}) == 1);
}

TEST_CASE("a large object arrives whole, aligned or not") {
  const test::scratch_dir dir;
  const stint::buffer<std::uint8_t> data{stint::cpu{}, (std::size_t{20} << 20U) + 77};
  for (std::size_t i = 0; auto& byte : data) byte = static_cast<std::uint8_t>(i++ % 251);
  for (const std::size_t skip : {0U, 1U}) {
    const auto bytes = std::as_bytes(std::span{data}).subspan(skip);
    REQUIRE(dir.store().create(std::to_string(skip), bytes));
    CHECK(std::ranges::equal(bytes_of(read_text(dir.store(), std::to_string(skip)).value_or("")),
                             bytes));
  }
}

TEST_CASE("a secret is for its owner alone") {
  const test::scratch_dir dir;
  dir.store().create("secret", bytes_of("x"), stint::readers::owner);
  using std::filesystem::perms;
  CHECK(std::filesystem::status(dir.path("secret")).permissions() ==
        (perms::owner_read | perms::owner_write));
}

TEST_CASE("a path that cannot be a store is refused by name") {
  const test::scratch_dir dir;
  dir.store().create("file", {});
  CHECK_FAILS(stint::config_error, "not writable",
              stint::directory_store::writable(dir.path("file/x")));
  CHECK_FAILS(stint::config_error, "s3://", stint::directory_store{"s3://bucket"});
  CHECK_FAILS(stint::config_error, "leads out", dir.store().size("../x"));
  CHECK_FAILS(stint::storage_error, "Not a directory", dir.store().list("file"));
}

TEST_SUITE_END();
