#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/store/detail/s3/client.hpp>

// The S3 store's `list` and `remove`, which treat a prefix that ends in `/` as a folder.
//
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

/// Visits a listing's pages, which have the whole names of objects, and of folders if `delimited`.
inline void for_each_page(const s3_client& client, const std::string& prefix, bool delimited,
                          const std::function<void(std::vector<std::string>)>& visit) {
  s3_request request{.query = {{"list-type", "2"}, {"prefix", prefix}},
                     .result = "ListBucketResult"};
  if (delimited) request.query["delimiter"] = "/";
  while (true) {
    const auto reply = client.require(request);
    const auto page = reply.xml.document_element();
    std::vector<std::string> names;
    for (const auto& each : page.children("Contents")) names.emplace_back(each.child_value("Key"));
    for (const auto& each : page.children("CommonPrefixes"))
      names.emplace_back(each.child_value("Prefix"));
    std::erase_if(names, [&](const std::string& name) { return !name.starts_with(prefix); });
    visit(std::move(names));
    if (!page.child("IsTruncated").text().as_bool()) return;
    const std::string next = page.child_value("NextContinuationToken");
    if (next.empty() || std::exchange(request.query["continuation-token"], next) == next) {
      client.fail(request, "the listing is cut short, and does not say where to go on");
    }
  }
}

inline std::string prefix_below(const std::string& object) {
  return object.empty() ? object : object + "/";
}

inline std::vector<std::string> list_folder(const s3_client& client, const std::string& folder) {
  const auto prefix = prefix_below(folder);
  std::set<std::string> sorted;
  for_each_page(client, prefix, true, [&](const std::vector<std::string>& names) {
    for (const auto& each : names) {
      const auto name = each.substr(prefix.size(), each.find('/', prefix.size()) - prefix.size());
      if (!name.empty() && !name.starts_with('.')) sorted.insert(name);
    }
  });
  return {sorted.begin(), sorted.end()};
}

/// Aborts the uploads whose markers are among the names, and only then deletes the objects.
inline void delete_with_uploads(const s3_client& client, std::span<const std::string> names) {
  for (const auto& each : names) {
    const auto object = object_marked_by(each);
    if (!object) continue;
    for (const auto& id : unfinished_uploads(client, *object)) abort_upload(client, *object, id);
  }
  if (client.location().is_google()) {
    return client.for_each_part(names.size(), [&](std::size_t index) {
      const s3_request request{.method = "DELETE", .object = names[index]};
      const auto reply = client.send(request);
      if (!reply.ok() && !reply.is({"NoSuchKey"})) client.fail(request, reply.problem);
    });
  }
  while (!names.empty()) {
    const auto batch = names.first(std::min<std::size_t>(names.size(), 1000));
    names = names.subspan(batch.size());
    pugi::xml_document list;
    auto objects = list.append_child("Delete");
    add_text(objects, "Quiet", "true");
    for (const auto& each : batch) add_text(objects.append_child("Object"), "Key", each);
    const auto body = request_body(list);
    client.require({.method = "POST",
                    .query = {{"delete", ""}},
                    .headers = {{"content-type", "application/xml"}},
                    .body = body,
                    .result = "DeleteResult"});
  }
}

/// Removes an object, all objects below it, and their unfinished uploads.
inline void remove_tree(const s3_client& client, const std::string& root) {
  std::set<std::string> folders;
  for_each_page(client, prefix_below(root), false, [&](const std::vector<std::string>& names) {
    delete_with_uploads(client, names);
    for (const auto& name : names) {
      for (auto end = name.find('/', root.size()); end != std::string::npos;
           end = name.find('/', end + 1)) {
        folders.insert(name.substr(0, end + 1));
      }
    }
  });
  // A server that has real folders, as SeaweedFS does, would go on listing the empty ones.
  std::vector<std::string> rest{folders.rbegin(), folders.rend()};
  if (!root.empty()) rest.insert(rest.end(), {root, upload_marker_of(root)});
  delete_with_uploads(client, rest);
}

}  // namespace stint::detail
