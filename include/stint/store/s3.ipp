#include <fmt/core.h>

#include <atomic>

#include <stint/store/detail/s3/folders.hpp>
#include <stint/store/detail/s3/read.hpp>
#include <stint/store/detail/s3/write.hpp>
#include <stint/store/s3.hpp>

namespace stint {
namespace detail {

inline s3_options checked_s3_options(s3_options options) {
  require_request_timeout("S3", options.timeout);
  require_setting(
      options.part_bytes >= 5U << 20U && options.part_bytes <= std::size_t{5} << 30U,
      fmt::format("an S3 part of {} MiB is not within 5 to 5120 MiB", options.part_bytes >> 20U));
  require_setting(options.connections >= 1 && options.connections <= 256,
                  fmt::format("{} S3 connections are not within 1 to 256", options.connections));
  require_setting(!options.region.empty() && percent_encoded(options.region) == options.region,
                  fmt::format("'{}' is not the name of an S3 region", options.region));
  const auto& method = options.encryption;
  require_setting(
      method.empty() || method == "AES256" || method == "aws:kms" || method == "aws:kms:dsse",
      "STINT_S3_ENCRYPTION must be AES256, aws:kms or aws:kms:dsse");
  require_setting(options.kms_key.empty() || method != "AES256",
                  "a KMS key needs aws:kms, not AES256");
  require_setting(is_one_word(options.kms_key),
                  "STINT_S3_KMS_KEY must be the id, alias or ARN of a key");
  require_readable_file("AWS_CA_BUNDLE", options.ca_file);
  return options;
}

/// The operations of `s3_store`, which turn a store's keys into requests for a bucket's objects.
class s3_backend final : public erased::store_backend {
 public:
  s3_backend(const std::string& url, const s3_options& options)
      : client_{std::make_shared<s3_client>(url, checked_s3_options(options))} {}

  bool create(key_in key, bytes_in bytes, readers who) const override {
    return create_once(key, {bytes.size(), bytes.data()}, who);
  }

  bool create_streaming(key_in key, bytes_in bytes, const arrival& await) const override {
    return create_once(key, {bytes.size(), bytes.data(), await}, readers::anyone);
  }

  bool create_from(key_in key, std::uint64_t size, const piece_maker& produce,
                   readers who) const override {
    return create_once(key, {.size = size, .produce = produce}, who);
  }

  void replace(key_in key, bytes_in bytes) const override {
    s3_write{*client_, object(*client_, key), {bytes.size(), bytes.data()}, s3_write::mode::replace}
        .run();
  }

  void append(key_in key, bytes_in bytes) const override {
    std::vector<std::byte> whole(size(key).value_or(0));
    if (!whole.empty()) whole.resize(read(key, 0, whole).value_or(0));
    whole.insert(whole.end(), bytes.begin(), bytes.end());
    replace(key, whole);
  }

  std::optional<std::size_t> read(key_in key, std::uint64_t offset,
                                  std::span<std::byte> into) const override {
    return read_object(*client_, object(*client_, key), offset, into);
  }

  std::optional<std::uint64_t> size(key_in key) const override {
    const auto found = first_byte_of(*client_, object(*client_, key));
    return found.exists ? std::optional{found.object_bytes} : std::nullopt;
  }

  std::vector<std::string> list(key_in key) const override {
    return list_folder(*client_, client_->location().object(key));
  }

  void remove(key_in key) const override { remove_tree(*client_, client_->location().object(key)); }

  std::string locate(key_in key) const override {
    return client_->location().url_of(client_->location().object(key));
  }

  revision_source revisions() const override {
    return [client = client_](key_in key) -> std::optional<revision> {
      auto found = first_byte_of(*client, object(*client, key));
      if (found.etag.empty()) return std::nullopt;
      return revision{found.object_bytes, std::move(found.etag)};
    };
  }

 private:
  /// The name in the bucket of a key that is to hold bytes, which the root cannot.
  static std::string object(const s3_client& client, key_in key) {
    auto name = client.location().object(key);
    if (!key.empty()) return name;
    throw config_error{"an object needs a name below " + client.location().url_of(name)};
  }

  bool create_once(key_in key, s3_body body, readers who) const {
    if (who == readers::owner) {
      throw config_error{"a secret is never kept in S3, so " + locate(key) + " cannot be made"};
    }
    s3_write write{*client_, object(*client_, key), std::move(body), s3_write::mode::create};
    if (!is_exclusive_) require_exclusive_create();
    return write.run();
  }

  /// Some servers ignore the condition. A job on one could have two coordinators.
  void require_exclusive_create() const {
    const auto probe = object(*client_, ".probe." + random_token());
    const auto wins = [&] { return s3_write{*client_, probe, {}, s3_write::mode::create}.run(); };
    wins();
    const bool overwrites = wins();
    client_->send({.method = "DELETE", .object = probe});
    if (overwrites) {
      throw config_error{
          fmt::format("the server at {} ignores If-None-Match, which stint needs to create an "
                      "object only once; "
                      "for Google Cloud Storage, set STINT_S3_DIALECT=google",
                      client_->location().authority())};
    }
    is_exclusive_ = true;
  }

  std::shared_ptr<const s3_client> client_;
  mutable std::atomic<bool> is_exclusive_ = false;
};

}  // namespace detail

s3_store::s3_store(const std::string& url, const s3_options& options)
    : store_handle{std::make_shared<detail::s3_backend>(url, options)} {}

}  // namespace stint
