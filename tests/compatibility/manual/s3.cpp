// Frozen: the component stint::s3, as the manual of release 0.1 shows it.
#include <stint/store/s3.hpp>

static_assert(stint::piecewise_store<stint::s3_store> && stint::revisioned_store<stint::s3_store>);

/// settings.cpp has the other fields of `s3_options`.
inline stint::any_store keep_in_s3(stint::store_openers& stores) {
  stint::s3_options options;
  options.credentials = [] {
    return stint::s3_credentials{
        .key_id = "id", .secret = "secret", .session_token = "token", .expiry = std::nullopt};
  };
  stint::add_s3(stores);
  stint::add_s3(stores, options);
  return stint::s3_store{"s3://bucket/tokens"};
}
