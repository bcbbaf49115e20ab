#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/store/detail/s3/uploads.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// An object's bytes: in the caller's memory, where they may still be arriving, or made on demand.
class s3_body {
 public:
  s3_body(std::span<const std::byte> bytes = {}, arrival await = {})
      : size_{bytes.size()}, bytes_{bytes}, await_{std::move(await)} {}
  s3_body(std::uint64_t size, piece_maker produce) : size_{size}, produce_{std::move(produce)} {}

  std::size_t size() const { return size_; }
  bool is_produced() const { return produce_ != nullptr; }

  void await(std::size_t end) const {
    if (await_) await_(std::min(end, size_));
  }

  /// `buffer` holds the bytes if they have to be made.
  std::string_view part(std::size_t offset, std::size_t most, std::string& buffer) const {
    const auto count = std::min(most, size_ - offset);
    if (!produce_) return text_of(bytes_.subspan(offset, count));
    buffer.resize(count);
    produce_(offset, std::as_writable_bytes(std::span{buffer}));
    return buffer;
  }

 private:
  std::size_t size_;
  std::span<const std::byte> bytes_;
  arrival await_;
  piece_maker produce_;
};

/// One object on its way. It carries a random token, so that after a lost reply its writer can tell
/// its own object from a rival's with the same bytes.
class s3_write {
 public:
  enum class mode : std::uint8_t { create, replace };

  s3_write(const s3_client& client, std::string object, s3_body body, mode how)
      : client_{&client},
        object_{std::move(object)},
        body_{std::move(body)},
        part_{client.part_size(body_.size(), default_part,
                               body_.is_produced() ? default_part : SIZE_MAX)},
        mode_{how} {}

  /// False if it was to create an object, and another writer has.
  bool run() {
    if (body_.size() > part_) return run_in_parts();
    body_.await(part_);
    std::string buffer;
    const s3_request request{.method = "PUT",
                             .object = object_,
                             .headers = conditional(properties()),
                             .body = body_.part(0, part_, buffer)};
    const auto reply = client_->send(request);
    if (reply.ok()) return true;
    if (reply.status != 412) client_->fail(request, reply.problem);
    return is_own().value_or(false);
  }

 private:
  static constexpr std::size_t default_part = std::size_t{16} << 20U;
  static constexpr const char* token_header = "x-amz-meta-stint-write";

  /// The server has refused a send_or_throw of the upload. Only reading back tells what that means.
  struct upload_refused : error {
    upload_refused(const char* of_method, long with_status, const std::string& problem)
        : error{problem}, method{of_method}, status{with_status} {}

    const char* method;
    long status;
  };

  named_values encryption() const {
    const auto& options = client_->options();
    named_values headers;
    if (!options.kms_key.empty()) {
      headers = {{"x-amz-server-side-encryption", "aws:kms"},
                 {"x-amz-server-side-encryption-aws-kms-key-id", options.kms_key}};
    }
    if (!options.encryption.empty()) headers["x-amz-server-side-encryption"] = options.encryption;
    return headers;
  }

  named_values properties() const {
    auto headers = encryption();
    headers[token_header] = token_;
    return headers;
  }

  named_values conditional(named_values headers) const {
    if (mode_ == mode::create) headers["if-none-match"] = "*";
    return headers;
  }

  /// Nothing if there is no object.
  std::optional<bool> is_own() const {
    const s3_request request{.method = "HEAD", .object = object_};
    const auto reply = client_->send(request);
    if (reply.status == 404) return std::nullopt;
    if (!reply.ok()) client_->fail(request, reply.problem);
    return reply.header(token_header) == token_;
  }

  bool run_in_parts() {
    client_->require(
        {.method = "PUT", .object = upload_marker_of(object_), .headers = encryption()});
    std::optional<bool> won;
    const scope_exit cleanup{[&] { clean_up(won.has_value() && mode_ == mode::create); }};
    for (backoff retries{client_->options().timeout}; !won;) {
      const auto refusal = upload();
      if (!refusal) {
        upload_id_.clear();
        won = true;
      } else if (const auto own = is_own(); own && (*own || mode_ == mode::create)) {
        won = own;
      } else if (refusal->status == 412) {
        won = false;
      } else if (refusal->status == 409 && retries.pause()) {
        abort_upload(*client_, object_, std::exchange(upload_id_, {}));
      } else {
        client_->fail({.method = refusal->method, .object = object_}, refusal->what());
      }
    }
    return *won;
  }

  std::optional<upload_refused> upload() {
    const auto begun = client_->require({.method = "POST",
                                         .object = object_,
                                         .query = {{"uploads", ""}},
                                         .headers = properties(),
                                         .result = "InitiateMultipartUploadResult"});
    upload_id_ = begun.xml.document_element().child_value("UploadId");
    std::vector<std::string> tags((body_.size() + part_ - 1) / part_);
    const auto send_part = [&](std::size_t index) {
      const named_values query{{"partNumber", std::to_string(index + 1)}, {"uploadId", upload_id_}};
      std::string buffer;
      tags[index] = send_or_throw({.method = "PUT",
                                   .object = object_,
                                   .query = query,
                                   .body = body_.part(index * part_, part_, buffer)})
                        .header("etag");
    };
    const auto await_part = [&](std::size_t index) { body_.await((index + 1) * part_); };
    try {
      client_->for_each_part(tags.size(), send_part, await_part);
      complete(tags);
      return std::nullopt;
    } catch (const upload_refused& refusal) {
      return refusal;
    }
  }

  void complete(const std::vector<std::string>& tags) const {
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
  }

  s3_reply send_or_throw(const s3_request& request) const {
    auto reply = client_->send(request);
    if (reply.ok()) return reply;
    const auto status = reply.is({"ConditionalRequestConflict"}) ? 409 : reply.status;
    throw upload_refused{request.method, status, reply.problem};
  }

  /// Once an object is created, its other uploads can only lose: those of rivals, of dead writers,
  /// and any that this one began without hearing of it.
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
