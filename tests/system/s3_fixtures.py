"""Real S3 servers for tests, and a proxy that mistreats them."""

import contextlib
import os
import uuid
from unittest import mock

import pytest

from s3_proxy import Proxy, error
from s3_servers import BUCKET, MinIO, SeaweedFS, isolate_from_aws, program

SLOW_DOWN = error(503, "SlowDown")
ON_S3 = [
    pytest.mark.skipif(
        not (program("minio") and program("weed")), reason="there is no MinIO or no SeaweedFS"
    ),
    pytest.mark.usefixtures("environment"),
]


@pytest.fixture(scope="module")
def minio():
    with MinIO() as started:
        yield started


@pytest.fixture(scope="module")
def seaweedfs():
    with SeaweedFS() as started:
        yield started


@pytest.fixture
def environment(tmp_path, minio):
    with mock.patch.dict(os.environ):
        isolate_from_aws(tmp_path)
        os.environ |= minio.variables | {"STINT_S3_PART_MIB": "5"}
        yield


@pytest.fixture(params=["minio", "seaweedfs"])
def server(request, environment):
    chosen = request.getfixturevalue(request.param)
    os.environ |= chosen.variables
    return chosen


@contextlib.contextmanager
def proxy_to(server):
    with Proxy(server) as started:
        os.environ["AWS_ENDPOINT_URL"] = started.url
        yield started
        assert started.faults == []


@pytest.fixture
def proxy(minio, environment):
    with proxy_to(minio) as started:
        yield started


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def url(prefix):
    return f"s3://{BUCKET}/{prefix}"
