#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/store/detail/s3/folders.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// The bytes of an object to upload. Either they are in the caller's memory, where `await` may have
/// to wait for them, or `produce` makes them on demand.
struct s3_body {
  std::size_t size = 0;
  const std::byte* data = nullptr;
  arrival await{};
  piece_maker produce{};

  void await_first(std::size_t bytes) const {
    if (await) await(std::min(bytes, size));
  }

  /// Up to `most` bytes from `offset` on. `buffer` holds them if they have to be made.
  std::string_view part(std::size_t offset, std::size_t most, std::string& buffer) const {
    const auto count = std::min(most, size - offset);
    if (!produce) return text_of({data + offset, count});
    buffer.resize(count);
    produce(offset, std::as_writable_bytes(std::span{buffer}));
    return buffer;
  }
};

/// One write of an object, by a PUT or a multipart upload. The object carries a random token, so
/// that after a lost reply the writer can tell its own object from another with the same bytes.
class s3_write {
 public:
  enum class mode : std::uint8_t { create, replace };

  s3_write(const s3_client& client, std::string object, s3_body body, mode how)
      : client_{&client},
        object_{std::move(object)},
        body_{std::move(body)},
        part_{client.part_size(body_.size, default_part, body_.produce ? default_part : SIZE_MAX)},
        mode_{how} {}

  /// False if the mode is `create` and another writer has created the object.
  bool run() {
    if (body_.size > part_)
      return client_->location().is_google() && mode_ == mode::create ? compose() : run_in_parts();
    body_.await_first(part_);
    std::string buffer;
    return put({}, body_.part(0, part_, buffer));
  }

 private:
  static constexpr std::size_t default_part = std::size_t{16} << 20U;

  std::string token_header() const {
    return client_->location().names().header("meta-stint-write");
  }

  bool put(named_values query, std::string_view bytes) const {
    const s3_request request{.method = "PUT",
                             .object = object_,
                             .query = std::move(query),
                             .headers = conditional(encrypted({{token_header(), token_}})),
                             .body = bytes};
    const auto reply = client_->send(request);
    if (reply.ok()) return true;
    if (reply.status != 412) client_->fail(request, reply.problem);
    return is_own().value_or(false);
  }

  /// Google's multipart uploads take no condition. So the parts go to a hidden object, of which the
  /// server then makes this one without copying.
  bool compose() const {
    auto draft = object_;
    draft.insert(draft.rfind('/') + 1, ".draft." + token_ + ".");
    const scope_exit cleanup{[&] {
      exception_from([&] { client_->send({.method = "DELETE", .object = draft, .once = true}); });
    }};
    s3_write{*client_, draft, body_, mode::replace}.run_in_parts();
    pugi::xml_document list;
    add_text(list.append_child("ComposeRequest").append_child("Component"), "Name", draft);
    return put({{"compose", ""}}, request_body(list));
  }

  /// The server has refused a request of the upload. Only reading back tells what that means.
  struct upload_refused : error {
    upload_refused(const char* of_method, long with_status, const std::string& problem)
        : error{problem}, method{of_method}, status{with_status} {}

    const char* method;
    long status;
  };

  /// Adds the headers that ask the server to encrypt.
  named_values encrypted(named_values headers) const {
    const auto& options = client_->options();
    if (!options.kms_key.empty()) {
      headers["x-amz-server-side-encryption"] = "aws:kms";
      headers["x-amz-server-side-encryption-aws-kms-key-id"] = options.kms_key;
    }
    if (!options.encryption.empty()) headers["x-amz-server-side-encryption"] = options.encryption;
    return headers;
  }

  named_values conditional(named_values headers) const {
    if (mode_ != mode::create) return headers;
    headers.insert(client_->location().is_google() ? std::pair{"x-goog-if-generation-match", "0"}
                                                   : std::pair{"if-none-match", "*"});
    return headers;
  }

  /// Whether the stored object has this write's token. Nothing if there is no object.
  std::optional<bool> is_own() const {
    const s3_request request{.method = "HEAD", .object = object_};
    const auto reply = client_->send(request);
    if (reply.status == 404) return std::nullopt;
    if (!reply.ok()) client_->fail(request, reply.problem);
    return reply.header(token_header().c_str()) == token_;
  }

  bool run_in_parts() {
    client_->require(
        {.method = "PUT", .object = upload_marker_of(object_), .headers = encrypted({})});
    std::optional<bool> won;
    const scope_exit cleanup{[&] { clean_up(won.has_value() && mode_ == mode::create); }};
    for (backoff retries{client_->options().timeout}; !won;) {
      try {
        upload();
        won = true;
      } catch (const upload_refused& refusal) {
        if (const auto own = is_own(); own && (*own || mode_ == mode::create)) {
          won = own;
        } else if (refusal.status == 412) {
          won = false;
        } else if (refusal.status == 409 && retries.pause()) {
          abort_upload(*client_, object_, std::exchange(upload_id_, {}));
        } else {
          client_->fail({.method = refusal.method, .object = object_}, refusal.what());
        }
      }
    }
    return *won;
  }

  void upload() {
    const auto begun = client_->require({.method = "POST",
                                         .object = object_,
                                         .query = {{"uploads", ""}},
                                         .headers = encrypted({{token_header(), token_}}),
                                         .result = "InitiateMultipartUploadResult"});
    upload_id_ = begun.xml.document_element().child_value("UploadId");
    std::vector<std::string> tags((body_.size + part_ - 1) / part_);
    const auto send_part = [&](std::size_t index) {
      const named_values query{{"partNumber", std::to_string(index + 1)}, {"uploadId", upload_id_}};
      std::string buffer;
      tags[index] = send_or_throw({.method = "PUT",
                                   .object = object_,
                                   .query = query,
                                   .body = body_.part(index * part_, part_, buffer)})
                        .header("etag");
    };
    const auto await_part = [&](std::size_t index) { body_.await_first((index + 1) * part_); };
    client_->for_each_part(tags.size(), send_part, await_part);

    pugi::xml_document list;
    auto parts = list.append_child("CompleteMultipartUpload");
    for (std::size_t index = 0; index < tags.size(); ++index) {
      const auto part = parts.append_child("Part");
      add_text(part, "PartNumber", std::to_string(index + 1));
      add_text(part, "ETag", tags[index]);
    }
    send_or_throw({.method = "POST",
                   .object = object_,
                   .query = {{"uploadId", upload_id_}},
                   .headers = conditional({{"content-type", "application/xml"}}),
                   .body = request_body(list),
                   .result = "CompleteMultipartUploadResult"});
    upload_id_.clear();
  }

  s3_reply send_or_throw(const s3_request& request) const {
    auto reply = client_->send(request);
    if (reply.ok()) return reply;
    const auto status = reply.is({"ConditionalRequestConflict"}) ? 409 : reply.status;
    throw upload_refused{request.method, status, reply.problem};
  }

  /// Aborts this upload and removes its marker. Once the object is created, its other uploads can
  /// only lose, so they go too: other writers', and any that began without their reply arriving.
  void clean_up(bool is_created) const noexcept try {
    constexpr bool once = true;
    if (!upload_id_.empty()) abort_upload(*client_, object_, upload_id_, once);
    for (const auto& id : unfinished_uploads(*client_, object_, once)) {
      if (!is_created) return;
      abort_upload(*client_, object_, id, once);
    }
    client_->send({.method = "DELETE", .object = upload_marker_of(object_), .once = once});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the marker stays.
  }

  const s3_client* client_;
  std::string object_;
  s3_body body_;
  std::size_t part_;
  mode mode_;
  std::string token_ = random_token() + random_token();
  std::string upload_id_;
};

}  // namespace stint::detail
