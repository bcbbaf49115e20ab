#include <stint/store/etcd.hpp>

#include "store_conformance.hpp"

namespace {

/// A fresh prefix in the cluster that tests/system/stores/test_etcd.py has started.
struct scratch_prefix {
  std::string url = stint::environment::of_process().text("STINT_TEST_ETCD").value() + "/" +
                    stint::detail::random_token();

  stint::etcd_store store(const std::string& below = {}) const {
    return stint::etcd_store{url + below};
  }
};

stint::etcd_store open_with(const std::string& url, const stint::environment& variables = {}) {
  return stint::etcd_store{url, stint::etcd_options::from_environment(variables)};
}

}  // namespace

TEST_SUITE_BEGIN("etcd");

TEST_CASE("a URL names endpoints and a prefix") {
  CHECK(open_with("etcd://a:1,b.c:2379,[::1]:65535/x/y/").locate("key") ==
        "etcd://a:1,b.c:2379,[::1]:65535/x/y/key");
  stint::store_openers stores;
  stint::add_etcd(stores, {});
  CHECK(stores.at("etcd")("etcd://a:1/x").locate("") == "etcd://a:1/x");
  CHECK(stores.at("etcds")("etcds://a:1/x").locate("") == "etcds://a:1/x");
}

TEST_CASE("a bad URL is refused with its fault") {
  for (const auto* url : {"", "http://a:1/x", "etcd:/a:1/x"}) {
    CHECK_FAILS(stint::config_error, "is not etcd's", open_with(url));
  }
  for (const auto* url : {"etcd://", "etcd://a:1", "etcd://a:1/"}) {
    CHECK_FAILS(stint::config_error, "has no prefix", open_with(url));
  }
  for (const auto* url : {"etcd://a:1//", "etcd://a:1/x//y", "etcd://a:1/x/.."}) {
    CHECK_FAILS(stint::config_error, "empty or starts with a dot", open_with(url));
  }
  for (const std::string endpoint :
       {"", "a", "a:", ":1", "a:0", "a:65536", "a:1x", "::1:1", "a b:1"}) {
    CHECK_FAILS(stint::config_error, ("bad endpoint '" + endpoint + "'").c_str(),
                open_with("etcd://a:1," + endpoint + "/x"));
  }
}

TEST_CASE("a secret that is given in the wrong place is not repeated") {
  const auto refusal = [](const std::string& url, const stint::environment& variables) {
    return test::message_of<stint::config_error>([&] { open_with(url, variables); });
  };
  for (const auto* url : {"etcd://root:hunter2@a:1/x", "etcd://a:1/x?password=hunter2"}) {
    CHECK(refusal(url, {}) == "an etcd URL takes no user, password or query");
  }
  CHECK(refusal("etcds://a:1/x", {{"ETCDCTL_CERT", "/dev/null"}, {"ETCDCTL_KEY", "hunter2"}}) ==
        "cannot read the file of etcd's client key (ETCDCTL_KEY): No such file or directory");
}

TEST_CASE("options that cannot work are refused") {
  CHECK_FAILS(stint::config_error, "only etcds:// URLs use TLS",
              open_with("etcd://a:1/x", {{"ETCDCTL_CACERT", "/dev/null"}}));
  CHECK_FAILS(stint::config_error, "go together",
              open_with("etcds://a:1/x", {{"ETCDCTL_CERT", "/dev/null"}}));
  for (const auto* timeout : {"0", "nan", "1e9"}) {
    CHECK_FAILS(stint::config_error, "is not within",
                open_with("etcd://a:1/x", {{"STINT_ETCD_TIMEOUT", timeout}}));
  }
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("etcd_cluster");

TEST_CASE_TEMPLATE_INVOKE(store_conformance, scratch_prefix);

TEST_CASE("an object may be twenty times etcd's largest request") {
  const auto store = scratch_prefix{}.store();
  const auto text = test::noise(std::size_t{30} << 20U);
  REQUIRE(store.create("seal", test::bytes_of(text)));
  CHECK(test::holds(store, "seal", text));
}

TEST_CASE("a store does not reach into a prefix that only starts like its own") {
  const scratch_prefix place;
  place.store("0").create("key", test::bytes_of("other"));
  place.store().create("mine", {});
  CHECK(place.store().list("") == std::vector<std::string>{"mine"});
  place.store().remove("");
  CHECK(place.store().list("").empty());
  CHECK(test::holds(place.store("0"), "key", "other"));
}

TEST_CASE("secrets and the store's own names are refused") {
  const auto store = scratch_prefix{}.store();
  CHECK_FAILS(stint::config_error, "never kept", store.create("key", {}, stint::readers::owner));
  CHECK_FAILS(stint::config_error, "starts with a dot", store.remove(".chunks"));
  CHECK(store.list("").empty());
}

TEST_SUITE_END();
