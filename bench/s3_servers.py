"""Real S3 servers on loopback, and a client that shares no code with stint. The tests use them."""

import contextlib
import hashlib
import hmac
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self
from urllib.parse import quote
from xml.etree import ElementTree

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
KEY_ID, SECRET, BUCKET, KMS_KEY = "testkey", "hunter2-of-the-tests", "bucket", "test-key"


def program(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=CACHE / "stint/s3-servers/bin")


def isolate_from_aws(home: Path) -> None:
    """No client that this process starts will find the user's own keys or endpoints."""
    for name in [each for each in os.environ if each.startswith(("AWS_", "STINT_S3_"))]:
        del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["AWS_CONFIG_FILE"] = str(home / "config")
    os.environ["AWS_SHARED_CREDENTIALS_FILE"] = str(home / "credentials")


class Server:
    """Its data is in memory, so that no disk sets the pace."""

    def __init__(self) -> None:
        self._owned = contextlib.ExitStack()
        self.folder = Path(self._owned.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        self.port = self.reserve_port()
        self.process: subprocess.Popen[bytes] | None = None
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }

    def reserve_port(self) -> int:
        """It stays ours while the server is down."""
        holder = self._owned.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return int(holder.getsockname()[1])

    def command(self) -> tuple[list[str], dict[str, str]]:
        raise NotImplementedError

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._owned.close()

    def start(self) -> None:
        (self.folder / "data").mkdir(exist_ok=True)
        command, variables = self.command()
        variables["HOME"] = str(self.folder)
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command, env=variables, cwd=self.folder, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 120
        while not self._serves():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"the server did not start:\n{(self.folder / 'log').read_text()}"
                )
            time.sleep(0.05)

    def _serves(self) -> bool:
        with contextlib.suppress(OSError):
            self.call("PUT", "")
            return self.call("PUT", "ready", body=b"yes")[0].status == 200
        return False

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def call(
        self, method: str, key: str, query: dict[str, str] | None = None, body: bytes = b""
    ) -> tuple[http.client.HTTPResponse, bytes]:
        return self.request(method, quote(f"/{BUCKET}/{key}".rstrip("/")), query or {}, body, "s3")

    def request(
        self, method: str, path: str, query: dict[str, str], body: bytes, service: str
    ) -> tuple[http.client.HTTPResponse, bytes]:
        pairs = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(query.items()))
        now, digest = (
            time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()),
            hashlib.sha256(body).hexdigest(),
        )
        headers = {
            "content-type": "application/x-www-form-urlencoded"
            if service == "sts"
            else "text/plain",
            "host": f"127.0.0.1:{self.port}",
            "x-amz-content-sha256": digest,
            "x-amz-date": now,
        }
        lines, names = "".join(f"{k}:{v}\n" for k, v in headers.items()), ";".join(headers)
        canonical = "\n".join([method, path, pairs, lines, names, digest]).encode()
        scope = f"{now[:8]}/us-east-1/{service}/aws4_request"
        summary = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(canonical).hexdigest()}"
        code = f"AWS4{SECRET}".encode()
        for text in [*scope.split("/"), summary]:
            code = hmac.digest(code, text.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={KEY_ID}/{scope}, SignedHeaders={names}, "
            f"Signature={code.hex()}"
        )
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 60)) as line:
            line.request(method, f"{path}?{pairs}", body, headers)
            reply = line.getresponse()
            return reply, reply.read()

    def _listed(self, query: dict[str, str], path: str) -> list[str]:
        reply, body = self.call("GET", "", query)
        if reply.status != 200:
            raise RuntimeError(f"the listing failed: {body!r}")
        return [each.text or "" for each in ElementTree.fromstring(body).findall(path)]

    def keys(self, prefix: str) -> list[str]:
        """The first thousand."""
        return self._listed({"list-type": "2", "prefix": prefix}, "{*}Contents/{*}Key")

    def uploads(self, key: str) -> list[str]:
        return self._listed({"uploads": "", "prefix": key}, "{*}Upload/{*}UploadId")


class MinIO(Server):
    def command(self) -> tuple[list[str], dict[str, str]]:
        flags = ["--address", f"127.0.0.1:{self.port}", "--certs-dir", "certs", "data"]
        return [program("minio") or "minio", "server", *flags], {
            "MINIO_ROOT_USER": KEY_ID,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_DOMAIN": "s3.localhost",
            "MINIO_KMS_SECRET_KEY": f"{KMS_KEY}:{'A' * 43}=",
        }

    def temporary_credentials(self) -> dict[str, str]:
        """From its STS, by the names that AWS gives the fields."""
        form = b"Action=AssumeRole&Version=2011-06-15"
        reply = ElementTree.fromstring(self.request("POST", "/", {}, form, "sts")[1])
        fields = reply.findall(".//{*}Credentials/*")
        return {each.tag.partition("}")[2]: each.text or "" for each in fields}


class SeaweedFS(Server):
    def command(self) -> tuple[list[str], dict[str, str]]:
        keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        user = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "users.json").write_text(json.dumps({"identities": [user]}))
        ports = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        return [
            *(
                program("weed") or "weed",
                "server",
                "-dir=data",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
            ),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=30"),
            *("-s3", f"-s3.port={self.port}", "-s3.port.iceberg=0", "-s3.config=users.json"),
            "-s3.domainName=s3.localhost",
            *(f"-{name}={self.reserve_port()}" for name in [*ports, "s3.port.grpc"]),
        ], {}
