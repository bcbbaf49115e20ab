#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <stint/store/detail/s3/client.hpp>

// Unfinished multipart uploads take space for ever, and no listing of objects shows them. So an
// empty, hidden marker stands beside an object while it is uploaded. The marker makes a dead
// writer's folder visible, and names the uploads to abort when that folder is removed.
namespace stint::detail {

inline constexpr std::string_view upload_marker_start = ".upload.";

inline std::string upload_marker_of(std::string object) {
  return object.insert(object.rfind('/') + 1, upload_marker_start);
}

inline std::optional<std::string> object_marked_by(std::string name) {
  const auto last = name.rfind('/') + 1;
  if (!std::string_view{name}.substr(last).starts_with(upload_marker_start)) return std::nullopt;
  return name.erase(last, upload_marker_start.size());
}

/// The ids of an object's unfinished uploads; none if the server will not tell. Some servers find
/// them by no prefix but the whole name.
inline std::vector<std::string> unfinished_uploads(const s3_client& client,
                                                   const std::string& object, bool once = false) {
  std::vector<std::string> ids;
  s3_request request{.query = {{"uploads", ""}, {"prefix", object}},
                     .result = "ListMultipartUploadsResult",
                     .once = once};
  while (true) {
    const auto reply = client.send(request);
    const auto page = reply.xml.child(request.result);
    for (const auto& each : page.children("Upload")) {
      if (object == each.child_value("Key")) ids.emplace_back(each.child_value("UploadId"));
    }
    const std::string next = page.child_value("NextUploadIdMarker");
    if (!page.child("IsTruncated").text().as_bool() ||
        object != page.child_value("NextKeyMarker") ||
        std::exchange(request.query["upload-id-marker"], next) == next) {
      return ids;
    }
    request.query["key-marker"] = object;
  }
}

/// Ignores a refusal: the upload may be gone already, or the bucket's policy may not allow this.
inline void abort_upload(const s3_client& client, const std::string& object, const std::string& id,
                         bool once = false) {
  client.send({.method = "DELETE", .object = object, .query = {{"uploadId", id}}, .once = once});
}

}  // namespace stint::detail
