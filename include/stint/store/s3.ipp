#include <fmt/core.h>
#include <unistd.h>

#include <atomic>

#include <stint/core/half.hpp>
#include <stint/store/detail/s3/folders.hpp>
#include <stint/store/detail/s3/read.hpp>
#include <stint/store/detail/s3/write.hpp>
#include <stint/store/s3.hpp>

namespace stint {
namespace detail {

inline s3_options validated(s3_options options) {
  const auto require = [](bool holds, const std::string& otherwise) {
    if (!holds) throw config_error{otherwise};
  };
  const auto timeout = options.timeout.count();
  require(is_finite(static_cast<float>(timeout)) && timeout >= 0.1 && timeout <= 1e6,
          fmt::format("the S3 timeout of {:g} s is not within 0.1 s to 1e6 s", timeout));
  require(
      options.part_bytes >= 5U << 20U && options.part_bytes <= std::size_t{5} << 30U,
      fmt::format("an S3 part of {} MiB is not within 5 to 5120 MiB", options.part_bytes >> 20U));
  require(options.connections >= 1 && options.connections <= 256,
          fmt::format("{} S3 connections are not within 1 to 256", options.connections));
  require(!options.region.empty() && percent_encoded(options.region) == options.region,
          fmt::format("'{}' is not the name of an S3 region", options.region));
  const auto& method = options.encryption;
  require(method.empty() || method == "AES256" || method == "aws:kms" || method == "aws:kms:dsse",
          "STINT_S3_ENCRYPTION must be AES256, aws:kms or aws:kms:dsse");
  require(options.kms_key.empty() || method != "AES256", "a KMS key needs aws:kms, not AES256");
  require(is_one_word(options.kms_key), "STINT_S3_KMS_KEY must be the id, alias or ARN of a key");
  if (!options.ca_file.empty() && ::access(options.ca_file.c_str(), R_OK) != 0) {
    throw config_error{fmt::format("cannot read the file of AWS_CA_BUNDLE: {}", errno_text())};
  }
  return options;
}

class s3_objects {
 public:
  s3_objects(const std::string& url, const s3_options& options) : client{url, validated(options)} {}

  /// The name of a key that is to hold bytes.
  std::string object(const std::string& key) const {
    if (key.empty()) throw config_error{"an object needs a name below " + locate(key)};
    return client.location().object(key);
  }

  std::string locate(const std::string& key) const {
    return client.location().url_of(client.location().object(key));
  }

  bool create(const std::string& key, s3_body body, readers who) const {
    if (who == readers::owner) {
      throw config_error{
          fmt::format("a secret is never kept in S3, so {} cannot be made", locate(key))};
    }
    s3_write write{client, object(key), std::move(body), s3_write::mode::create};
    if (!is_exclusive_) require_exclusive_create();
    return write.run();
  }

  s3_client client;

 private:
  /// Some servers ignore the condition. A job on one could have two coordinators.
  void require_exclusive_create() const {
    const auto probe = object(fmt::format(".probe.{}", random_token()));
    const auto wins = [&] { return s3_write{client, probe, {}, s3_write::mode::create}.run(); };
    wins();
    const bool overwrites = wins();
    client.send({.method = "DELETE", .object = probe});
    if (overwrites) {
      throw config_error{fmt::format(
          "the server at {} ignores If-None-Match, which stint needs to create an object only once",
          client.location().authority())};
    }
    is_exclusive_ = true;
  }

  mutable std::atomic<bool> is_exclusive_ = false;
};

}  // namespace detail

s3_store::s3_store(const std::string& url, const s3_options& options)
    : objects_{std::make_shared<detail::s3_objects>(url, options)} {}

bool s3_store::create(const std::string& key, std::span<const std::byte> bytes, readers who) const {
  return objects_->create(key, {bytes}, who);
}

bool s3_store::create_streaming(const std::string& key, std::span<const std::byte> bytes,
                                const arrival& await) const {
  return objects_->create(key, {bytes, await}, readers::anyone);
}

bool s3_store::create_from(const std::string& key, std::uint64_t size, const piece_maker& produce,
                           readers who) const {
  return objects_->create(key, {size, produce}, who);
}

void s3_store::replace(const std::string& key, std::span<const std::byte> bytes) const {
  using detail::s3_write;
  s3_write{objects_->client, objects_->object(key), {bytes}, s3_write::mode::replace}.run();
}

void s3_store::append(const std::string& key, std::span<const std::byte> bytes) const {
  auto whole = detail::read_text(*this, key).value_or("");
  whole.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  replace(key, detail::bytes_of(whole));
}

std::optional<std::size_t> s3_store::read(const std::string& key, std::uint64_t offset,
                                          std::span<std::byte> into) const {
  return detail::read_object(objects_->client, objects_->object(key), offset, into);
}

std::optional<std::uint64_t> s3_store::size(const std::string& key) const {
  return detail::object_size(objects_->client, objects_->object(key));
}

std::vector<std::string> s3_store::list(const std::string& key) const {
  return detail::list_folder(objects_->client, objects_->client.location().object(key));
}

void s3_store::remove(const std::string& key) const {
  detail::remove_tree(objects_->client, objects_->client.location().object(key));
}

std::string s3_store::locate(const std::string& key) const { return objects_->locate(key); }

revision_source s3_store::revisions() const {
  return [objects = objects_](const std::string& key) -> std::optional<revision> {
    auto found = detail::first_byte_of(objects->client, objects->object(key));
    if (found.etag.empty()) return std::nullopt;
    return revision{found.object_bytes, std::move(found.etag)};
  };
}

}  // namespace stint
