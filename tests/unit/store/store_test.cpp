#include <fcntl.h>

#include <cstring>
#include <stint/core/detail/posix.hpp>

#include "store_conformance.hpp"

using stint::detail::bytes_of;
using stint::detail::read_text;

TEST_SUITE_BEGIN("store");

TEST_CASE_TEMPLATE_INVOKE(store_conformance, test::scratch_dir);

TEST_CASE("no draft stays behind, whether its create wins or loses") {
  const test::scratch_dir dir;
  dir.store().require_writable();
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

TEST_CASE("a large cold read gives the same bytes from any offset to any address") {
  constexpr std::size_t size = (std::size_t{5} << 20U) + 77;
  constexpr std::size_t wanted = (std::size_t{3} << 20U) + 5;
  const test::scratch_dir dir;
  std::vector<std::byte> data(size);
  for (std::size_t i = 0; auto& byte : data) byte = static_cast<std::byte>(i++ % 251);
  REQUIRE(dir.store().create("key", data));
  const stint::detail::unique_fd file{::open(dir.store().locate("key").c_str(), O_RDONLY)};
  const auto pages = stint::detail::map_pages(size);
  for (const std::size_t offset : {0UL, 1UL, 4095UL, 4096UL, size / 2, size - 9, size + 4096}) {
    for (const std::size_t skew : {0U, 1U, 4095U}) {
      CAPTURE(offset);
      CAPTURE(skew);
      REQUIRE(::posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED) == 0);
      const std::span all{pages.get(), size};
      std::ranges::fill(all, std::byte{255});
      const auto rest = std::span{data}.subspan(std::min(offset, size));
      const auto count = std::min(wanted, rest.size());
      REQUIRE(dir.store().read("key", offset, all.subspan(skew, wanted)) == count);
      CHECK(std::memcmp(&all[skew], rest.data(), count) == 0);
      CHECK(std::ranges::count(all, std::byte{255}) == size - count);
    }
  }
}

TEST_CASE("a secret is for its owner alone") {
  const test::scratch_dir dir;
  dir.store().create("secret", bytes_of("x"), stint::readers::owner);
  using std::filesystem::perms;
  CHECK(std::filesystem::status(dir.path("secret")).permissions() ==
        (perms::owner_read | perms::owner_write));
}

TEST_CASE("what a link inside a folder leads to is read, but never changed or removed") {
  namespace fs = std::filesystem;
  const test::scratch_dir dir;
  const auto store = dir.store("ours");
  store.create("folder/own", {});
  dir.store("theirs").create("deep/file", bytes_of("kept"));
  fs::create_directory_symlink(dir.path("theirs"), store.locate("folder/link"));

  CHECK(read_text(store, "folder/link/deep/file") == "kept");
  CHECK_FAILS(stint::storage_error, "link is a symbolic link", store.create("folder/link/new", {}));
  CHECK_THROWS_AS(store.replace("folder/link/deep/file", {}), stint::storage_error);
  CHECK_THROWS_AS(store.append("folder/link/deep/file", bytes_of("!")), stint::storage_error);
  store.remove("folder/link/deep/file");
  store.remove("folder/link/deep");
  SUBCASE("by its name") { store.remove("folder/link"); }
  SUBCASE("with a slash") { store.remove("folder/link/"); }
  SUBCASE("with its folder") { store.remove("folder"); }
  CHECK_FALSE(fs::is_symlink(store.locate("folder/link")));
  CHECK(dir.store("theirs").list("") == std::vector<std::string>{"deep"});
  CHECK(read_text(dir.store("theirs"), "deep/file") == "kept");
}

TEST_CASE("a link may put one of the store's folders on another disk") {
  const test::scratch_dir dir;
  const auto store = stint::directory_store::writable(dir.path("ours"));
  const auto disk = stint::directory_store::writable(dir.path("disk"));
  std::filesystem::create_directory_symlink(disk.locate(""), store.locate("folder"));
  for (const char* key : {"folder/a/file", "folder/b/file"}) CHECK(store.create(key, {}));
  store.remove("folder/a");
  store.remove("folder/");
  CHECK(disk.list("") == std::vector<std::string>{"b"});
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
