#include <fmt/core.h>

#include <initializer_list>

#include <stint/store/detail/s3/aws_profile.hpp>
#include <stint/store/detail/s3/credentials.hpp>
#include <stint/store/s3_options.hpp>

namespace stint {
namespace detail {

/// Looks up S3 settings and credentials as AWS's own tools do: variables first, then the profile.
class aws_settings {
 public:
  explicit aws_settings(environment variables) : variables_{std::move(variables)} {}

  /// The first value that is set. A name in capitals is a variable, and any other the profile's.
  std::string first_of(std::initializer_list<const char*> names, const char* otherwise = "") const {
    for (const char* name : names) {
      const bool is_variable = name[0] >= 'A' && name[0] <= 'Z';
      if (auto value = is_variable ? variables_.text(name) : profile_.text(name)) return *value;
    }
    return otherwise;
  }

  bool is_on(std::initializer_list<const char*> names) const {
    const auto value = first_of(names, "0");
    if (value == "1" || lowered(value) == "true") return true;
    if (value == "0" || lowered(value) == "false") return false;
    throw config_error{fmt::format("{} is '{}', not true or false", *names.begin(), value)};
  }

  s3_addressing addressing() const {
    const auto style = first_of({"STINT_S3_ADDRESSING", "s3.addressing_style"}, "auto");
    if (style == "auto") return s3_addressing::automatic;
    if (style == "virtual") return s3_addressing::virtual_hosted;
    if (style == "path") return s3_addressing::path;
    throw config_error{"the S3 addressing style is '" + style + "', not auto, virtual or path"};
  }

  s3_dialect dialect() const {
    const auto name = first_of({"STINT_S3_DIALECT"}, "auto");
    if (name == "auto") return s3_dialect::automatic;
    if (name == "amazon") return s3_dialect::amazon;
    if (name == "google") return s3_dialect::google;
    throw config_error{"STINT_S3_DIALECT is '" + name + "', not auto, amazon or google"};
  }

  s3_credential_source credentials(const s3_options& s3) const {
    if (is_on({"STINT_S3_ANONYMOUS"})) return {};
    if (auto fixed = keys("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")) {
      return [issued = *fixed] { return issued; };
    }
    const auto token_file = first_of({"AWS_WEB_IDENTITY_TOKEN_FILE", "web_identity_token_file"});
    if (!token_file.empty()) return web_identity(s3, token_file);
    // Going on to a later source would mean working under another identity than was asked for.
    refuse_any_of({"role_arn", "sso_session", "sso_start_url"});
    if (profile_keys()) {
      return [variables = variables_] { return aws_settings{variables}.reread_keys(); };
    }
    if (const auto command = profile_.text("credential_process"))
      return process_source{*command, variables_};
    if (auto agent = container(s3)) return agent;
    if (auto url = variables_.text("STINT_S3_METADATA_URL");
        url && !is_on({"AWS_EC2_METADATA_DISABLED"})) {
      if (url->ends_with('/')) url->pop_back();
      return instance_source{{"the instance metadata service", *url, s3.ca_file}};
    }
    throw config_error{fmt::format(
        "there are no S3 credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or put keys "
        "in the profile '{}'. The instance metadata service is asked only at "
        "STINT_S3_METADATA_URL, and not with AWS_EC2_METADATA_DISABLED",
        profile_name_)};
  }

 private:
  std::optional<s3_credentials> keys(const char* id, const char* secret, const char* token) const {
    // A value that comes from a Kubernetes secret often ends in a newline.
    const auto word = [&](const char* name) { return std::string{trimmed(first_of({name}))}; };
    s3_credentials found{word(id), word(secret), word(token)};
    if (found.key_id.empty() != found.secret.empty()) {
      throw config_error{fmt::format("{} and {} go together, but only one is set", id, secret)};
    }
    if (found.key_id.empty()) return std::nullopt;
    return found;
  }

  std::optional<s3_credentials> profile_keys() const {
    return keys("aws_access_key_id", "aws_secret_access_key", "aws_session_token");
  }

  s3_credentials reread_keys() const {
    if (auto found = profile_keys()) return *found;
    throw storage_error{fmt::format("the profile '{}' no longer has keys", profile_name_)};
  }

  void refuse_any_of(std::initializer_list<const char*> settings) const {
    for (const char* each : settings) {
      if (!profile_.text(each)) continue;
      throw config_error{fmt::format(
          "the profile '{0}' gets its credentials by {1}, which stint leaves to AWS's command; use "
          "another profile with `credential_process = aws configure export-credentials --profile "
          "{0}`",
          profile_name_, each)};
    }
  }

  s3_credential_source web_identity(const s3_options& s3, const std::string& token_file) const {
    const auto role = first_of({"AWS_ROLE_ARN", "role_arn"});
    if (role.empty()) throw config_error{"a web identity needs a role: set AWS_ROLE_ARN"};
    const auto url =
        first_of({"AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL", "sts.endpoint_url", "endpoint_url"},
                 aws_endpoint("sts", s3.region).c_str());
    const auto session = first_of({"AWS_ROLE_SESSION_NAME", "role_session_name"}, "stint");
    return web_identity_source{{"STS", url, s3.ca_file}, token_file, role, session};
  }

  s3_credential_source container(const s3_options& s3) const {
    const auto path = variables_.text("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    const auto url =
        path ? "http://169.254.170.2" + *path : first_of({"AWS_CONTAINER_CREDENTIALS_FULL_URI"});
    if (url.empty()) return {};
    if (!container_source::may_ask(web_address::parse(url, "the container credentials' URL"))) {
      throw config_error{
          "the container credentials' URL must use https://, unless it is on loopback or is that "
          "of ECS or EKS"};
    }
    return container_source{{"the container's agent", url, s3.ca_file},
                            first_of({"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"}),
                            first_of({"AWS_CONTAINER_AUTHORIZATION_TOKEN"})};
  }

  environment variables_;
  std::string profile_name_ = variables_.text("AWS_PROFILE").value_or("default");
  environment profile_ = aws_profile::read(profile_name_, variables_);
};

}  // namespace detail

s3_options s3_options::from_environment(const environment& variables) {
  const detail::aws_settings given{variables};
  s3_options result;
  result.endpoint = given.first_of(
      {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "s3.endpoint_url", "endpoint_url"});
  result.region = given.first_of({"AWS_REGION", "AWS_DEFAULT_REGION", "region"}, "us-east-1");
  result.addressing = given.addressing();
  result.dialect = given.dialect();
  result.ca_file = given.first_of({"AWS_CA_BUNDLE", "ca_bundle"});
  result.encryption = given.first_of({"STINT_S3_ENCRYPTION"});
  result.kms_key = given.first_of({"STINT_S3_KMS_KEY"});
  result.sign_payloads = given.is_on({"STINT_S3_SIGN_PAYLOADS", "s3.payload_signing_enabled"});
  if (const auto mebibytes = variables.number<std::uint32_t>("STINT_S3_PART_MIB")) {
    result.part_bytes = std::size_t{*mebibytes} << 20U;
  }
  result.connections = variables.number<int>("STINT_S3_CONNECTIONS").value_or(result.connections);
  result.timeout =
      seconds{variables.number<double>("STINT_S3_TIMEOUT").value_or(result.timeout.count())};
  result.credentials = given.credentials(result);
  return result;
}

}  // namespace stint
