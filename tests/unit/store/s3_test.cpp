#include <stint/store/detail/s3/client.hpp>
#include <stint/store/detail/s3/credentials.hpp>
#include <stint/store/s3.hpp>

#include "store_conformance.hpp"

using stint::config_error;
using stint::s3_options;
using namespace std::chrono_literals;

namespace {

using names = std::vector<std::string>;

std::string variable(const char* name) {
  return stint::environment::of_process().text(name).value();
}

/// A fresh prefix on a server that tests/system/stores/test_s3.py has started.
struct scratch_prefix {
  std::string url = variable("STINT_TEST_S3") + "/" + stint::detail::random_token();

  stint::s3_store store(const std::string& below = {}) const {
    return stint::s3_store{url + below};
  }
};

/// A home directory with AWS's two files.
class home {
 public:
  explicit home(const std::string& config = {}, const std::string& credentials = {}) {
    write("config", config);
    write("credentials", credentials);
  }

  void write(const std::string& file, const std::string& text) const {
    dir_.store().replace(".aws/" + file, test::bytes_of(text));
  }

  s3_options options(stint::environment variables = {}) const {
    variables.set("HOME", dir_.path());
    variables.set("AWS_EC2_METADATA_DISABLED", "true");
    return s3_options::from_environment(variables);
  }

 private:
  test::scratch_dir dir_;
};

constexpr const char* default_keys =
    "[default]\naws_access_key_id=ID\naws_secret_access_key=hunter2";

std::string signature_of(const char* method, const std::string& object,
                         const stint::detail::named_values& query,
                         const stint::detail::named_values& headers, std::string_view body = {}) {
  using namespace stint::detail;
  signable_request request{method, percent_encoded(object, "/"), canonical_query(query), headers};
  request.headers["host"] = "examplebucket.s3.amazonaws.com";
  request.headers["x-amz-content-sha256"] = sha256_hex(body);
  constexpr std::time_t may_24_2013 = 1369353600;
  sign_for_s3(request, {"AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"},
              "us-east-1", may_24_2013);
  return request.headers.at("authorization");
}

/// It only computes the address.
std::string address_of(const std::string& url, const s3_options& options) {
  const stint::detail::s3_location place{url, options};
  return place.scheme() + "://" + place.authority() + place.path_of(place.object("k"));
}

}  // namespace

TEST_SUITE_BEGIN("s3");

// From "Signature Calculations for the Authorization Header" in Amazon S3's API reference.
TEST_CASE("signatures are those of AWS's examples") {
  CHECK(signature_of("GET", "/test.txt", {}, {{"range", "bytes=0-9"}}) ==
        "AWS4-HMAC-SHA256 Credential=AKIAIOSFODNN7EXAMPLE/20130524/us-east-1/s3/aws4_request, "
        "SignedHeaders=host;range;x-amz-content-sha256;x-amz-date, "
        "Signature=f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41");
  CHECK(signature_of("PUT", "/test$file.text", {},
                     {{"date", "Fri, 24 May 2013 00:00:00 GMT"},
                      {"x-amz-storage-class", "REDUCED_REDUNDANCY"}},
                     "Welcome to Amazon S3.")
            .ends_with("98ad721746da40c64f1a55b78f14c238d841ea1380cd77a1b5971af0ece108bd"));
  CHECK(signature_of("GET", "/", {{"lifecycle", ""}}, {})
            .ends_with("fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543"));
  CHECK(signature_of("GET", "/", {{"prefix", "J"}, {"max-keys", "2"}}, {})
            .ends_with("34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7"));
}

TEST_CASE("the bucket goes in the host or in the path") {
  CHECK(address_of("s3://b/a b/", {.region = "eu-west-1"}) ==
        "https://b.s3.eu-west-1.amazonaws.com/a%20b/k");
  CHECK(address_of("s3://b.c", {}) == "https://s3.us-east-1.amazonaws.com/b.c/k");
  CHECK(address_of("s3://b/", {.endpoint = "http://cwlota.com:80/"}) == "http://b.cwlota.com/k");
  CHECK(address_of("s3://b/p", {.endpoint = "http://[::1]:9/s3"}) == "http://[::1]:9/s3/b/p/k");
  s3_options hosted{.endpoint = "http://localhost:9",
                    .addressing = stint::s3_addressing::virtual_hosted};
  CHECK(address_of("s3://b/p", hosted) == "http://b.localhost:9/p/k");
  hosted.endpoint = "http://127.0.0.1";
  CHECK_FAILS(config_error, "needs a host name", address_of("s3://b", hosted));
}

TEST_CASE("bad URLs, keys and options are refused, and no secret is repeated") {
  const s3_options local{.endpoint = "http://127.0.0.1:1"};
  const auto open = [&](const char* url) { return stint::s3_store{url, local}; };
  CHECK_FAILS(config_error, "is not S3's", open("s3:/b"));
  for (const auto* url : {"s3://", "s3:///p", "s3://b:9000/p", "s3://../p"}) {
    CHECK_FAILS(config_error, "no valid bucket name", open(url));
  }
  for (const auto* url : {"s3://b//", "s3://b/x//y", "s3://b/x/.."}) {
    CHECK_FAILS(config_error, "a name in its prefix", open(url));
  }
  CHECK(test::message_of<config_error>([&] { open("s3://id:hunter2@b/p"); }) ==
        "an S3 URL takes no key, secret or query; set the AWS_* variables");
  for (const auto* key : {"../x", "/x", "x/", "a/./b", "a\nb"}) {
    CHECK_FAILS(config_error, "not a plain path", open("s3://b/p").locate(key));
  }
  CHECK_FAILS(config_error, "never kept", open("s3://b").create("k", {}, stint::readers::owner));

  const home user{"", default_keys};
  for (const auto& [name, value, words] : std::vector<std::array<const char*, 3>>{
           {"AWS_ENDPOINT_URL", "localhost:9000", "http[s]://host"},
           {"AWS_ENDPOINT_URL", "http://id:hunter2@localhost", "without a password"},
           {"AWS_REGION", "a/b", "not the name of an S3 region"},
           {"AWS_CA_BUNDLE", "/absent", "AWS_CA_BUNDLE"},
           {"AWS_ACCESS_KEY_ID", "ID", "go together"},
           {"AWS_PROFILE", "absent", "no [profile absent]"},
           {"AWS_WEB_IDENTITY_TOKEN_FILE", "/dev/null", "AWS_ROLE_ARN"},
           {"STINT_S3_ADDRESSING", "dns", "auto, virtual or path"},
           {"STINT_S3_ENCRYPTION", "kms", "aws:kms"},
           {"STINT_S3_KMS_KEY", "a\r\nb: c", "id, alias or ARN"},
           {"STINT_S3_SIGN_PAYLOADS", "maybe", "true or false"},
           {"STINT_S3_PART_MIB", "4", "5 to 5120"},
           {"STINT_S3_CONNECTIONS", "0", "1 to 256"},
           {"STINT_S3_TIMEOUT", "nan", "is not within"}}) {
    const stint::environment variables{{name, value}};
    const auto refusal =
        test::message_of<config_error>([&] { stint::s3_store{"s3://b", user.options(variables)}; });
    CHECK(refusal.c_str() == doctest::Contains{words});
    CHECK(refusal.find("hunter2") == std::string::npos);
  }
}

TEST_CASE("parts fill the connections, and there are never more than 10,000") {
  const stint::detail::s3_client client{"s3://b", {.endpoint = "http://127.0.0.1:1"}};
  constexpr std::size_t mib = 1U << 20U;
  CHECK(client.part_size(20 * mib, 16 * mib) == 16 * mib);
  CHECK(client.part_size(256 * mib, 16 * mib) == 32 * mib);
  CHECK(client.part_size(640'000 * mib, 16 * mib) == 64 * mib);
  CHECK(client.part_size(640'000 * mib + 1, 16 * mib) == 65 * mib);
}

TEST_CASE("variables go before the credentials file, and that before the config file") {
  const home user{
      "\xEF\xBB\xBF# A note\r\n[default]\r\nregion = eu-west-1\r\n\r\n"
      "[ profile  lab ] ; ours\nREGION=US-EAST-04A # there\nendpoint_url = http://localhost:1\n"
      "services = local\naws_access_key_id = OLD\naws_secret_access_key = old\n"
      "s3 =\n  addressing_style = virtual\n\tpayload_signing_enabled = True\nca_bundle = /ca\n"
      "[services local]\ns3 =\n  endpoint_url = http://localhost:2\n",
      std::string{default_keys} +
          "\n[lab]\n  aws_access_key_id = \"LAB\"\n"
          "  aws_secret_access_key = a#b;c=\n  aws_session_token: t\n"};
  CHECK(user.options().region == "eu-west-1");
  CHECK(user.options().credentials().secret == "hunter2");

  const auto lab = user.options({{"AWS_PROFILE", "lab"}});
  const auto keys = lab.credentials();
  CHECK(
      names{lab.region, lab.endpoint, lab.ca_file, keys.key_id, keys.secret, keys.session_token} ==
      names{"US-EAST-04A", "http://localhost:2", "/ca", "LAB", "a#b;c=", "t"});
  CHECK(lab.addressing == stint::s3_addressing::virtual_hosted);
  CHECK(lab.sign_payloads);

  const auto own = user.options({{"AWS_PROFILE", "lab"},
                                 {"AWS_DEFAULT_REGION", "r"},
                                 {"AWS_ENDPOINT_URL", "http://localhost:3"},
                                 {"AWS_ACCESS_KEY_ID", "A\n"},
                                 {"AWS_SECRET_ACCESS_KEY", "s\n"}});
  const auto given = own.credentials();
  CHECK(names{own.region, own.endpoint, given.key_id, given.secret, given.session_token} ==
        names{"r", "http://localhost:3", "A", "s", ""});
}

TEST_CASE("a bad line is named by its number, and is not quoted") {
  for (const auto* text : {"[default]\nhunter2", "\nsecret = hunter2", "#\n[hunter2"}) {
    const auto refusal = test::message_of<config_error>([&] { home{"", text}.options(); });
    CHECK(refusal.starts_with("line 2 of "));
    CHECK(refusal.find("hunter2") == std::string::npos);
  }
}

TEST_CASE("no other identity is taken in place of the one that was asked for") {
  CHECK_FAILS(config_error, "there are no S3 credentials", home{}.options());
  CHECK_FAILS(config_error, "by role_arn", home{"[default]\nrole_arn = r", default_keys}.options());
  CHECK_FAILS(config_error, "export-credentials --profile default",
              home{"[default]\nsso_session = lab"}.options());
  const auto by_process = [](const std::string& command) {
    return home{"[default]\ncredential_process = " + command}.options().credentials();
  };
  const auto issued = by_process(
      R"("echo" '{"AccessKeyId": "ID", "SecretAccessKey": "key", "SessionToken": "pass"}' "")");
  CHECK(std::tie(issued.key_id, issued.secret, issued.session_token) ==
        std::tuple{"ID", "key", "pass"});
  CHECK_FAILS(config_error, "has failed", by_process("false"));
  CHECK_FAILS(config_error, "not credentials", by_process("echo secret"));
  CHECK_FALSE(home{"", default_keys}.options({{"STINT_S3_ANONYMOUS", "1"}}).credentials);
}

TEST_CASE("a container's token goes in plain text only to loopback") {
  const auto may_ask = [](const char* url) {
    return stint::detail::container_source::may_ask(stint::detail::web_address::parse(url, "it"));
  };
  CHECK(may_ask("http://127.0.0.2:80/x"));
  CHECK(may_ask("https://agent.invalid/x"));
  CHECK_FALSE(may_ask("http://agent.invalid/x"));
  CHECK_FALSE(may_ask("http://127.0.0.1.invalid/x"));
}

TEST_CASE("an expiry may have a fraction and an offset") {
  using stint::detail::parse_timestamp;
  for (const auto* text :
       {"2013-05-24T00:00:00Z", "2013-05-24T00:00:00.25+00:00", "2013-05-23T18:30:00-05:30"}) {
    CHECK(parse_timestamp(text) == std::chrono::system_clock::from_time_t(1369353600));
  }
  CHECK(parse_timestamp("9999-12-31T23:59:59Z") > std::chrono::system_clock::now());
  for (const auto* text : {"", "2013-05-24", "2013-05-24T00:00:00", "2013-05-24T00:00:00Zx"}) {
    CHECK_FALSE(parse_timestamp(text));
  }
}

TEST_CASE("credentials that are still valid outlast their issuer") {
  int calls = 0;
  const auto expiry = std::chrono::system_clock::now() + 1s;
  stint::detail::credential_cache cache{[&] {
    if (++calls > 1) throw stint::storage_error{"down"};
    return stint::s3_credentials{"ID", "secret", "", expiry};
  }};
  CHECK_FAILS(stint::storage_error, "down",
              while (cache.current()) std::this_thread::sleep_for(5ms));
  CHECK(std::chrono::system_clock::now() >= expiry);
  CHECK(calls < 10);
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("s3_server");

TEST_CASE_TEMPLATE_INVOKE(store_conformance, scratch_prefix);

TEST_CASE("of racing multipart uploads exactly one wins") {
  const auto store = scratch_prefix{}.store();
  const auto text = test::noise(6'000'000);
  const auto own = [&](int rank) { return std::to_string(rank).append(text); };
  std::array<bool, 4> won{};
  test::on_ranks(4, [&](int rank) {
    won[static_cast<std::size_t>(rank)] = store.create("key", test::bytes_of(own(rank)));
  });
  REQUIRE(std::ranges::count(won, true) == 1);
  const auto winner = own(static_cast<int>(std::ranges::find(won, true) - won.begin()));
  CHECK_FALSE(store.create("key", test::bytes_of(winner)));
  CHECK(test::holds(store, "key", winner));
  store.replace("key", test::bytes_of(text));
  CHECK(test::holds(store, "key", text));
}

TEST_CASE("a streaming create reads no byte before it has arrived") {
  const auto store = scratch_prefix{}.store();
  for (const std::size_t size : {1000U, 11'000'000U}) {
    const auto text = test::noise(size);
    std::string arriving(size, '\0');
    std::size_t arrived = 0;
    CHECK(store.create_streaming(std::to_string(size), test::bytes_of(arriving), [&](auto bytes) {
      arrived += text.copy(&arriving[arrived], bytes - arrived, arrived);
    }));
    CHECK(test::holds(store, std::to_string(size), text));
  }
  const auto text = test::noise(11'000'000);
  CHECK_FAILS(stint::fatal_error, "lost",
              store.create_streaming("cut", test::bytes_of(text), [](auto bytes) {
                if (bytes > 6'000'000) throw stint::fatal_error{"the device is lost"};
              }));
  CHECK_FALSE(store.size("cut"));
}

TEST_CASE("names may have any printable characters, and a prefix keeps to itself") {
  const scratch_prefix place;
  const names odd{"100%25", "<a&b>", "a b+c", "k=v?#", "\xC3\xA9"};
  for (const auto& name : odd) CHECK(place.store().create("a+ =/" + name, test::bytes_of(name)));
  place.store("0").create("key", {});
  CHECK(place.store().list("a+ =") == odd);
  for (const auto& name : odd) CHECK(test::holds(place.store(), "a+ =/" + name, name));
  place.store().remove("");
  CHECK(place.store().list("").empty());
  CHECK(place.store("0").size("key") == 0U);
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("s3_instance");

TEST_CASE("the instance metadata service is asked with a session's token") {
  const stint::detail::instance_source source{{"the mock", variable("STINT_TEST_METADATA"), ""}};
  const auto issued = source();
  CHECK(names{issued.key_id, issued.secret, issued.session_token} ==
        names{"ID", "secret", "token"});
  CHECK(issued.expiry > std::chrono::system_clock::now());
}

TEST_SUITE_END();
