"""The S3 store, against real servers, and through a proxy that mistreats them."""

import collections
import json
import os
import ssl
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from unittest import mock
from urllib.parse import parse_qsl

import pytest

from etcd_cluster import Authority, wait_until
from s3_fixtures import ON_S3, SLOW_DOWN, proxy_to
from s3_proxy import Proxy, Reply, Scripted, error
from s3_servers import BUCKET, KMS_KEY, SECRET, isolate_from_aws
from stint_job import BIN
from support import (
    stint,
)

pytest_plugins = ["s3_fixtures"]
pytestmark = ON_S3

EVERY_CALL = ["size k", "read k", "list k", "create k v", "replace k v", "append k v", "remove k"]
THREE_PARTS = 11_000_000
LARGE = f"0123456789 {THREE_PARTS // 10}"
CONFLICT = error(409, "ConditionalRequestConflict")
NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


def start_suite(variables, *filters):
    command = [BIN / "s3_tests", *filters]
    return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)


def assert_passes(suite):
    output, _ = suite.communicate()
    assert suite.returncode == 0, output
    assert " 0 passed" not in output


@pytest.fixture(scope="module", autouse=True)
def conformance_on_seaweedfs(seaweedfs, tmp_path_factory):
    """It makes rival writers take turns a second apart, so the races run beside the other tests."""
    races = ["of racing creates*", "so too if*", "a reader never*"]
    filters = [["--test-case=it is a store*", f"--subcase={each}"] for each in races]
    filters.append([f"--subcase-exclude={','.join(races)}"])
    variables = seaweedfs.variables | {
        "STINT_TEST_S3": f"s3://{BUCKET}/suite",
        "STINT_S3_PART_MIB": "5",
    }
    with mock.patch.dict(os.environ):
        isolate_from_aws(tmp_path_factory.mktemp("home"))
        suites = [start_suite(variables, "--test-suite=s3_server", *each) for each in filters]
    yield suites
    for each in suites:
        each.kill()
        each.wait()


def test_it_passes_the_conformance_suite_on_minio(url):
    assert_passes(start_suite({"STINT_TEST_S3": url}, "--test-suite=s3_server"))


def test_the_bucket_can_be_in_the_host_name(server, url, prefix, connect):
    with proxy_to(server) as proxy:
        endpoint = f"http://s3.localhost:{proxy.server_port}"
        client = connect(url, {"AWS_ENDPOINT_URL": endpoint, "STINT_S3_ADDRESSING": "virtual"})
        calls = ["create a/k v", "read a/k", "list a", "remove a", "size a/k"]
        assert [client(each) for each in calls] == ["won", "v", "k", "done", "absent"]
    hosts = {each.headers["Host"] for each in proxy.seen}
    assert hosts == {f"{BUCKET}.s3.localhost:{proxy.server_port}"}


def test_listing_and_removing_go_on_past_a_page(server, url, prefix, connect):
    names = [f"{number:04}" for number in range(1005)]
    client = connect(url)
    for name in names:
        assert client(f"replace many/{name}") == "done"
    with proxy_to(server) as proxy:
        client = connect(url)
        assert client("list many").split() == names
        assert proxy.steps() == ["list", "list"]
        assert client("remove many") == "done"
    assert server.keys(prefix) == []


@pytest.mark.parametrize("step", ["put", "begin", "part", "complete"])
def test_a_create_whose_reply_is_lost_knows_that_it_won(server, url, prefix, connect, step):
    with proxy_to(server) as proxy:
        client = connect(url)
        proxy.next(step, proxy.lose_reply)
        text = "v" if step == "put" else LARGE
        assert client(f"create k {text}") == "won"
        assert client(f"create k {text}") == "lost"
    assert len(server.call("GET", f"{prefix}/k")[1]) == (1 if step == "put" else THREE_PARTS)
    assert server.keys(prefix) == [f"{prefix}/k"]
    assert server.uploads(f"{prefix}/k") == []


@pytest.mark.parametrize(("step", "text"), [("put", "v"), ("part", LARGE), ("complete", LARGE)])
def test_a_rival_with_the_same_bytes_is_not_mistaken_for_oneself(proxy, url, connect, step, text):
    client, rival, outcomes = connect(url), connect(url), []
    proxy.next(step, lambda _: outcomes.append(rival(f"create k {text}")))
    outcomes.append(client(f"create k {text}"))
    assert outcomes == ["won", "lost"]


def test_troubles_that_pass_are_not_seen(proxy, minio, url, prefix, connect):
    client = connect(url)
    failure_in_a_200 = error(200, "InternalError")
    for step in ("put", "begin", "part", "get", "list", "delete"):
        proxy.next(step, SLOW_DOWN, None, Reply(502, b"<html>"))
    proxy.next("put", CONFLICT)
    proxy.next("complete", failure_in_a_200, Reply(200, b"  "), CONFLICT)
    proxy.next("list", proxy.cut_reply, Reply(200, b"<ListBucketResult><Contents>"))
    proxy.next("delete", Reply(200, b"<DeleteResult>" + failure_in_a_200.body + b"</DeleteResult>"))
    assert [client("create a/small v"), client(f"create a/large {LARGE}")] == ["won", "won"]
    assert proxy.steps().count("begin") == 3 + 2
    assert client("size a/large") == str(THREE_PARTS)
    proxy.next("get", proxy.forward, proxy.cut_reply, proxy.cut_reply)
    assert (client("read a/large") == "0123456789" * (THREE_PARTS // 10)) is True
    assert [client("list a"), client("remove a")] == ["large small", "done"]
    assert minio.keys(prefix) == minio.uploads(f"{prefix}/a/large") == []


def test_parts_travel_at_the_same_time(proxy, url, connect):
    client, together = connect(url), threading.Barrier(3)

    def when_three_are_here(request):
        together.wait(60)
        return proxy.forward(request)

    proxy.next("part", *[when_three_are_here] * 3)
    assert client(f"create k {LARGE}") == "won"
    proxy.next("get", proxy.forward, *[when_three_are_here] * 3)
    assert len(client("read k")) == THREE_PARTS
    assert not together.broken


def test_a_read_never_mixes_two_versions(proxy, minio, url, prefix, connect):
    client = connect(url, {"STINT_S3_CONNECTIONS": 1})
    assert client(f"replace k a {THREE_PARTS}") == "done"

    def replace_first(request):
        minio.call("PUT", f"{prefix}/k", body=b"b" * THREE_PARTS)
        return proxy.forward(request)

    proxy.next("get", proxy.forward, proxy.forward, replace_first)
    assert collections.Counter(client("read k")) == {"b": THREE_PARTS}


def test_a_server_that_is_down_or_silent_is_an_error_and_never_an_absence(proxy, url, connect):
    client = connect(url, {"STINT_S3_TIMEOUT": 0.2})
    proxy.handle = lambda _: SLOW_DOWN
    for call in EVERY_CALL:
        assert client(call).startswith("storage_error: ")
    assert len(proxy.seen) <= 6 * len(EVERY_CALL)
    released = threading.Event()
    proxy.handle = lambda _: released.wait(60) and None
    assert "still fails after" in client("size k")
    released.set()


def test_refusals_name_their_cause(proxy, url, connect):
    for call in EVERY_CALL:
        assert "NoSuchBucket" in connect("s3://absent/run")(call)
    refusal = connect(url, {"AWS_SECRET_ACCESS_KEY": "another-secret"})("size k")
    assert refusal.startswith(f"config_error: GET {url}/k at 127.0.0.1")
    assert "SignatureDoesNotMatch" in refusal
    assert "AccessDenied" in connect(url, {"STINT_S3_ANONYMOUS": 1})("size k")

    client = connect(url)
    assert client("size k") == "absent"
    proxy.next("get", Reply(404, b"<html/>"), error(403, "AccessDenied", f"You sent {SECRET}"))
    proxy.next("get", Reply(301, headers={"x-amz-bucket-region": "eu-west-1"}))
    proxy.next("get", Reply(206, b"x", {"Content-Range": "bytes 5-5/9"}))
    for ending in (
        "HTTP 404",
        "HTTP 403 AccessDenied",
        "AWS_REGION is eu-west-1)",
        "was asked for",
    ):
        refusal = client("size k")
        assert refusal.startswith("storage_error: ")
        assert refusal.endswith(ending)


def test_a_server_that_ignores_the_condition_is_refused(url, connect):
    with Scripted(lambda _: Reply(200)) as careless:
        assert "ignores If-None-Match" in connect(url, {"AWS_ENDPOINT_URL": careless.url})(
            "create k v"
        )
    assert set(careless.steps()) == {"hidden"}


def test_abandoned_uploads_are_cleaned_up(server, url, prefix, connect):
    with proxy_to(server) as proxy:
        client = connect(url)
        proxy.next("part", proxy.forward, error(507, "StorageFull"))
        assert "StorageFull" in client(f"create full/k {LARGE}")
        assert server.uploads(f"{prefix}/full/k") == server.keys(prefix) == []

        for folder in ("dead", "retried", "single"):
            doomed = connect(url)
            proxy.next("complete", lambda _, doomed=doomed: doomed.process.kill())
            assert doomed(f"create {folder}/k {LARGE}") == ""
            assert len(server.uploads(f"{prefix}/{folder}/k")) == 1
        assert "dead" in client("list").split()
        assert client("list dead") == ""
        calls = ["remove dead", f"create retried/k {LARGE}", "remove single/k"]
        assert [client(each) for each in calls] == ["done", "won", "done"]
    assert [server.uploads(f"{prefix}/{each}/k") for each in ("dead", "retried", "single")] == [
        []
    ] * 3
    assert server.keys(prefix) == [f"{prefix}/retried/k"]


def test_the_server_encrypts_with_the_kms_key(minio, url, prefix, connect):
    client = connect(url, {"STINT_S3_KMS_KEY": KMS_KEY})
    for key, text, size in (("small", "v", 1), ("large", LARGE, THREE_PARTS)):
        assert client(f"create {key} {text}") == "won"
        assert len(client(f"read {key}")) == size
        reply, _ = minio.call("HEAD", f"{prefix}/{key}")
        assert reply.getheader("x-amz-server-side-encryption-aws-kms-key-id").endswith(KMS_KEY)


@pytest.mark.parametrize(
    ("step", "size", "signs"),
    [("put", 10, 0), ("put", 3_000_000, 0), ("part", THREE_PARTS, 0), ("part", THREE_PARTS, 1)],
)
def test_an_upload_that_is_damaged_on_its_way_is_sent_again(
    server, url, connect, step, size, signs
):
    def damage(request):
        request.body = b"!" + request.body[1:]
        return proxy.forward(request)

    with proxy_to(server) as proxy:
        client = connect(url, {"STINT_S3_SIGN_PAYLOADS": signs})
        proxy.next(step, damage)
        assert client(f"create k 0123456789 {size // 10}") == "won"
        assert (client("read k") == "0123456789" * (size // 10)) is True


def test_tls_verifies_the_server(minio, url, connect, tmp_path):
    authority, context = Authority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(authority.cert, authority.key)
    with Proxy(minio, context) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        refusal = connect(url)("size k")
        assert refusal.startswith("config_error: ")
        assert "certificate" in refusal
        assert connect(url, {"AWS_CA_BUNDLE": authority.ca})(f"create k {LARGE}") == "won"


class Issuer(Scripted):
    """A mock of STS and of a container's agent. Its credentials are real, from MinIO's STS."""

    def __init__(self, minio, lifetime):
        self.minio, self.lifetime, self.issued = minio, lifetime, []
        super().__init__(self.issue)

    def issue(self, request):
        expiry = (datetime.now(UTC) + timedelta(seconds=self.lifetime)).isoformat()
        fields = self.minio.temporary_credentials() | {"Expiration": expiry}
        self.issued.append(fields["SessionToken"])
        if request.method == "GET":
            return Reply(200, json.dumps(fields | {"Token": fields["SessionToken"]}).encode())
        text = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        for tag in (
            "Credentials",
            "AssumeRoleWithWebIdentityResult",
            "AssumeRoleWithWebIdentityResponse",
        ):
            text = f"<{tag}>{text}</{tag}>"
        return Reply(200, text.encode())

    def variables(self, kind, token_file):
        if kind == "container":
            return NO_KEYS | {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{self.url}/v1",
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token_file,
            }
        return NO_KEYS | {
            "AWS_ENDPOINT_URL_STS": self.url,
            "AWS_WEB_IDENTITY_TOKEN_FILE": token_file,
            "AWS_ROLE_ARN": "arn:aws:iam::1:role/trainer",
        }

    def last_token(self):
        request = self.seen[-1]
        return (
            request.headers["Authorization"]
            or dict(parse_qsl(request.body.decode()))["WebIdentityToken"]
        )


@pytest.mark.parametrize("kind", ["web identity", "container"])
def test_credentials_rotate(proxy, minio, url, connect, tmp_path, kind):
    def token_in_use():
        assert client("replace k v") == "done"
        return proxy.seen[-1].headers["x-amz-security-token"]

    token = tmp_path / "token"
    token.write_text("first+token\n")
    with Issuer(minio, lifetime=2) as issuer:
        client = connect(url, issuer.variables(kind, token))
        first = token_in_use()
        assert issuer.last_token() == "first+token"
        token.write_text("second")
        issuer.lifetime = 3600
        second = wait_until(lambda: (now := token_in_use()) != first and now)
        assert issuer.last_token() == "second"
        assert token_in_use() == second == issuer.issued[-1]

        proxy.next("put", error(400, "ExpiredToken"))
        assert token_in_use() == issuer.issued[-1] != second

        issuer.handle = lambda _: error(400, "InvalidIdentityToken", "second")
        refusal = connect(url, issuer.variables(kind, token))("size k")
        assert refusal.startswith("config_error: ")
        assert refusal.endswith("gave no credentials: HTTP 400 InvalidIdentityToken")

        passing = [lambda _: error(400, "InvalidIdentityToken")] * (kind == "web identity")
        replies = iter([*passing, lambda _: Reply(503), lambda _: None, issuer.issue])
        issuer.handle = lambda request: next(replies)(request)
        assert connect(url, issuer.variables(kind, token))("size k") == "1"


def test_a_credentials_file_is_read_again_when_its_key_is_rejected(minio, url, connect, tmp_path):
    def write(secret):
        key_id = minio.variables["AWS_ACCESS_KEY_ID"]
        text = f"[lab]\naws_access_key_id = {key_id}\naws_secret_access_key = {secret}\n"
        (tmp_path / "credentials").write_text(text)

    write("withdrawn")
    client = connect(url, NO_KEYS | {"AWS_PROFILE": "lab"})
    assert "SignatureDoesNotMatch" in client("size k")
    write(SECRET)
    assert client("size k") == "absent"


def test_the_instance_metadata_service_is_used_only_on_request(url):
    roles = "/latest/meta-data/iam/security-credentials/"
    keys = {"AccessKeyId": "ID", "SecretAccessKey": "secret", "Token": "token"}
    pages = {
        roles: "trainer\n",
        f"{roles}trainer": json.dumps(keys | {"Expiration": "2200-01-01T00:00:00Z"}),
    }

    def serve(request):
        if request.method == "PUT" and request.headers["X-aws-ec2-metadata-token-ttl-seconds"]:
            return Reply(200, b"session")
        if request.headers["X-aws-ec2-metadata-token"] != "session":
            return Reply(401)
        return Reply(200, pages[request.path].encode())

    with Scripted(serve) as service:
        # AWS_EC2_METADATA_DISABLED is set, and overrules even a request.
        os.environ |= NO_KEYS | {"STINT_S3_METADATA_URL": service.url}
        assert "there are no S3 credentials" in stint("report", url).stderr
        assert service.seen == []
        assert_passes(start_suite({"STINT_TEST_METADATA": service.url}, "--test-suite=s3_instance"))
        assert len(service.seen) == 3


def test_it_passes_the_conformance_suite_on_seaweedfs(conformance_on_seaweedfs):
    for each in conformance_on_seaweedfs:
        assert_passes(each)
