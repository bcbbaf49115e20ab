#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include <stint/store/detail/s3/client.hpp>

namespace stint::detail {

/// What one ranged GET of the S3 store has found.
struct s3_range {
  bool exists = true;
  std::size_t bytes = 0;
  /// Both are unknown, and so empty, if the range lies past the end.
  std::uint64_t object_bytes = 0;
  std::string etag{};
};

/// Reads one range with one request. `into` must not be empty.
inline s3_range read_range(const s3_client& client, const std::string& object, std::uint64_t offset,
                           std::span<std::byte> into) {
  const s3_request request{
      .object = object,
      .headers = {{"range", fmt::format("bytes={}-{}", offset, offset + into.size() - 1)}},
      .into = into};
  const auto reply = client.send(request);
  // A missing bucket, or a web server that is not S3, also gives a 404.
  if (reply.is({"NoSuchKey"})) return {.exists = false};
  if (reply.status == 416) return {};
  if (!reply.ok()) client.fail(request, reply.problem);

  s3_range got{true, reply.delivered, reply.delivered, reply.header("etag")};
  if (reply.status == 200 && (offset == 0 || got.bytes == 0)) return got;
  const auto range = reply.header("content-range");
  const auto start = fmt::format("bytes {}-{}/", offset, offset + got.bytes - 1);
  if (range.starts_with(start)) {
    got.object_bytes = leading_integer<std::uint64_t>(range.substr(start.size()));
    if (got.bytes == into.size() || offset + got.bytes == got.object_bytes) return got;
  }
  client.fail(request, "the reply is not the range that was asked for");
}

/// Gets an object's size and ETag. A HEAD would not say what is missing: the key or the bucket.
inline s3_range first_byte_of(const s3_client& client, const std::string& object) {
  std::array<std::byte, 1> first{};
  return read_range(client, object, 0, first);
}

/// Whether the parts, read at different moments, are all of one version of the object.
inline bool are_of_one_version(const std::vector<s3_range>& parts, std::uint64_t offset,
                               std::size_t part) {
  const auto& first = parts.front();
  for (const auto& each : parts) {
    if (offset < first.object_bytes && (each.bytes == 0 || each.etag != first.etag)) return false;
    offset += part;
  }
  return true;
}

/// The S3 store's `read`. It gets ranges in parallel, each straight into its place in the buffer.
inline std::optional<std::size_t> read_object(const s3_client& client, const std::string& object,
                                              std::uint64_t offset, std::span<std::byte> into) {
  if (into.empty() || offset > INT64_MAX - into.size()) {
    return first_byte_of(client, object).exists ? std::optional<std::size_t>{0} : std::nullopt;
  }
  const auto part = client.part_size(into.size(), 1U << 20U);
  backoff retries{client.options().timeout};
  do {
    std::vector<s3_range> parts((into.size() + part - 1) / part);
    std::atomic<std::size_t> last = parts.size();
    client.for_each_part(parts.size(), [&](std::size_t index) {
      if (index > last) return;
      const auto place = into.subspan(index * part, std::min(part, into.size() - index * part));
      parts[index] = read_range(client, object, offset + index * part, place);
      if (parts[index].bytes < place.size()) last = index;
    });
    const auto& first = parts.front();
    if (!first.exists) return std::nullopt;
    if (first.bytes == 0) return 0;
    if (are_of_one_version(parts, offset, part)) {
      return std::min<std::uint64_t>(into.size(), first.object_bytes - offset);
    }
  } while (retries.pause());
  throw storage_error{client.location().url_of(object) + " keeps changing while it is read"};
}

}  // namespace stint::detail
