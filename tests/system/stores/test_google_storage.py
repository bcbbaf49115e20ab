"""The S3 store's dialect for Google Cloud Storage, against a mock of that service's XML API."""

import hashlib
import hmac
import os
import re
import threading
import uuid
from unittest import mock
from xml.sax.saxutils import escape

import pytest

from s3_proxy import Reply, Scripted, error
from s3_servers import isolate_from_aws
from support import paced, run_to_end

SECRET = "made-up"


def is_signed(request):
    found = re.fullmatch(
        r"GOOG4-HMAC-SHA256 Credential=ID/(\S+), SignedHeaders=(\S+), Signature=(\S+)",
        request.headers["Authorization"],
    )
    if not found:
        return False
    scope, names, signature = found.groups()
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    path, _, query = request.target.partition("?")
    lines = [request.method, path, query, headers, names, request.headers["x-goog-content-sha256"]]
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    summary = "\n".join(["GOOG4-HMAC-SHA256", request.headers["x-goog-date"], scope, digest])
    key = f"GOOG4{SECRET}".encode()
    for text in (*scope.split("/"), summary):
        key = hmac.digest(key, text.encode(), "sha256")
    return scope.endswith("/storage/goog4_request") and key.hex() == signature


def xml(root, text):
    return Reply(200, f"<{root}>{text}</{root}>".encode())


class Google(Scripted):
    """It ignores If-None-Match, and has neither conditions on uploads in parts nor bulk deletes."""

    def __init__(self):
        self.objects, self.uploads, self.lock = {}, {}, threading.Lock()
        super().__init__(self.serve)

    def serve(self, request):
        name = request.path.removeprefix("/bucket").removeprefix("/")
        if not is_signed(request) or any(each.startswith("x-amz-") for each in request.headers):
            return error(400, "MalformedSecurityHeader")
        is_conditional = request.headers["x-goog-if-generation-match"] == "0"
        with self.lock:
            if "delete" in request.query or (is_conditional and request.method == "POST"):
                return error(400, "NotImplemented")
            if is_conditional and name in self.objects:
                return error(412, "PreconditionFailed")
            if request.query.keys() & {"uploads", "uploadId"}:
                return self.serve_upload(request, name)
            return self.serve_object(request, name) if name else self.listing(request.query)

    def serve_upload(self, request, name):
        upload = request.query.get("uploadId", uuid.uuid4().hex)
        if request.step == "begin":
            self.uploads[upload] = {}
            return xml("InitiateMultipartUploadResult", f"<UploadId>{upload}</UploadId>")
        if request.step == "part":
            self.uploads[upload][int(request.query["partNumber"])] = request.body
            return Reply(200, headers={"ETag": "part"})
        if request.step == "complete":
            parts = self.uploads.pop(upload)
            self.objects[name] = b"".join(parts[each] for each in sorted(parts)), ""
            return xml("CompleteMultipartUploadResult", "")
        return xml("ListMultipartUploadsResult", "")

    def serve_object(self, request, name):
        if request.method == "PUT":
            source = "compose" in request.query and re.search(
                "<Name>(.*)</Name>", request.body.decode()
            )
            data = self.objects[source[1]][0] if source else request.body
            self.objects[name] = data, request.headers.get("x-goog-meta-stint-write", "")
            return Reply(200)
        if name not in self.objects:
            return error(404, "NoSuchKey")
        data, token = self.objects.pop(name) if request.method == "DELETE" else self.objects[name]
        if request.method != "GET":
            return Reply(200, headers={"x-goog-meta-stint-write": token})
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        if not (part := data[first : last + 1]):
            return error(416, "InvalidRange")
        place = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
        return Reply(206, part, {"Content-Range": place, "ETag": token or "parts"})

    def listing(self, query):
        names = sorted(each for each in self.objects if each.startswith(query["prefix"]))
        keys = "".join(f"<Contents><Key>{escape(each)}</Key></Contents>" for each in names)
        return xml("ListBucketResult", keys)


@pytest.fixture
def google(tmp_path):
    with Google() as server, mock.patch.dict(os.environ):
        isolate_from_aws(tmp_path)
        os.environ |= {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_ACCESS_KEY_ID": "ID",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "STINT_S3_DIALECT": "google",
            "STINT_S3_PART_MIB": "5",
        }
        yield server


@pytest.mark.parametrize("repeats", [1, 1_200_000])
def test_an_object_of_any_size_is_created_only_once(google, connect, repeats):
    client = connect("s3://bucket/run")
    assert client(f"create folder/k 0123456789 {repeats}") == "won"
    assert client(f"create folder/k 9876543210 {repeats}") == "lost"
    assert (client("read folder/k") == "0123456789" * repeats) is True
    assert list(google.objects) == ["run/folder/k"]


def test_a_job_saves_prunes_and_resumes(google, tmp_path):
    options = "-n 1 --checkpoint-dir s3://bucket/run --keep-checkpoints 2"
    for steps in (2, 4, 6, 8):
        job = run_to_end(tmp_path / "run", options, paced(steps, "--checkpoint-every 2"))
    assert [each["step"] for each in job.events("restore")] == [0, 2, 4, 6]
    assert [name for name in google.objects if "/gen-00000001-" in name] == []
