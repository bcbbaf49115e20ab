#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <stint/core/config.hpp>
#include <stint/core/environment.hpp>
#include <stint/core/time.hpp>
#include <stint/store/s3_credentials.hpp>

namespace stint {

enum class s3_addressing : std::uint8_t { automatic, virtual_hosted, path };

/// Google Cloud Storage has its own signature and conditions. `automatic` goes by the endpoint.
enum class s3_dialect : std::uint8_t { automatic, amazon, google };

/// The settings of an `s3_store`. `docs/storage/s3.md` lists the variable behind each field.
struct s3_options {
  /// `http[s]://host[:port]`. Empty means AWS's own for the region.
  std::string endpoint{};
  std::string region = "us-east-1";
  s3_addressing addressing = s3_addressing::automatic;
  /// A PEM file. Without one, the system's CAs are trusted.
  std::string ca_file{};
  /// Without any, requests are not signed.
  s3_credential_source credentials{};

  /// By the server: `AES256`, `aws:kms` or `aws:kms:dsse`. A `kms_key` alone implies `aws:kms`.
  std::string encryption{};
  std::string kms_key{};
  /// Signs the SHA-256 of every upload, and not only of those up to 1 MiB. All carry their MD5.
  bool sign_payloads = false;

  /// The most bytes in one request, unless an object would have more than 10,000 parts.
  std::size_t part_bytes = std::size_t{64} << 20U;
  /// The most requests that one call has under way.
  int connections = 8;
  /// How long a request is tried again after it first fails.
  seconds timeout{60};
  s3_dialect dialect = s3_dialect::automatic;

  /// From the `AWS_*` and `STINT_S3_*` variables, and from AWS's config and credentials files.
  STINT_INLINE static s3_options from_environment(
      const environment& variables = environment::of_process());
};

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/store/s3_options.ipp>
#endif
