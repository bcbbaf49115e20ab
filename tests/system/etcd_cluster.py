"""Real etcd servers on loopback, their certificates, and a relay that mistreats requests."""

import base64
import contextlib
import http.client
import http.server
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def etcd_program():
    found = shutil.which("etcd") or shutil.which("etcd", path=CACHE / "stint/etcd/usr/bin")
    assert found, "there is no etcd; tests/run fetches it"
    return found


def wait_until(probe):
    deadline = time.monotonic() + 60
    while not (found := probe()):
        assert time.monotonic() < deadline, "the time ran out"
        time.sleep(0.02)
    return found


def reserve_port():
    """A socket that refuses connections, and keeps its port for a server that asks for it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def endpoint_of(bound):
    return f"127.0.0.1:{bound.getsockname()[1]}"


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def post(endpoint, path, body, tls=None):
    kind = http.client.HTTPSConnection if tls else http.client.HTTPConnection
    with contextlib.closing(kind(endpoint, timeout=60, **({"context": tls} if tls else {}))) as to:
        to.request("POST", path, body)
        reply = to.getresponse()
        return reply.status, reply.read()


class Authority:
    """A CA, and one certificate for 127.0.0.1 that serves servers and clients alike."""

    def __init__(self, folder):
        self.ca, self.cert, self.key = (folder / f"{name}.pem" for name in ("ca", "cert", "key"))
        new = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes"]
        ca = ["-subj", f"/CN={folder.name}", "-keyout", "ca.key", "-out", self.ca]
        leaf = [
            *("-subj", "/CN=test", "-keyout", self.key, "-out", self.cert),
            *("-CA", self.ca, "-CAkey", "ca.key"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"),
        ]
        for arguments in (ca, leaf):
            subprocess.run([*new, *arguments], cwd=folder, check=True, capture_output=True)
        self.variables = {
            "ETCDCTL_CACERT": self.ca,
            "ETCDCTL_CERT": self.cert,
            "ETCDCTL_KEY": self.key,
        }

    def context(self):
        context = ssl.create_default_context(cafile=self.ca)
        context.load_cert_chain(self.cert, self.key)
        return context


class Member:
    def __init__(self, folder, authority):
        self.folder = folder
        self.tls = authority.context() if authority else None
        self._ports = reserve_port(), reserve_port()
        self.endpoint, peer = map(endpoint_of, self._ports)
        client_url = f"{'https' if authority else 'http'}://{self.endpoint}"
        self.peer_url = f"http://{peer}"
        self.flags = [
            *(f"--name={folder.name}", f"--data-dir={folder}"),
            *(f"--listen-client-urls={client_url}", f"--advertise-client-urls={client_url}"),
            f"--listen-peer-urls={self.peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
        ]
        if authority:
            self.flags += [
                *(f"--cert-file={authority.cert}", f"--key-file={authority.key}"),
                *(f"--trusted-ca-file={authority.ca}", "--client-cert-auth"),
            ]
        self.process = None

    def start(self):
        # etcd 3.4 calls arm64 unsupported, and runs there only if it is told to.
        variables = {"ETCD_UNSUPPORTED_ARCH": "arm64"}
        with self.folder.with_suffix(".log").open("a") as log:
            command = [etcd_program(), *self.flags]
            self.process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def close(self):
        self.kill()
        for holder in self._ports:
            holder.close()

    def call(self, method, **request):
        """None if it fails."""
        with contextlib.suppress(OSError):
            status, body = post(self.endpoint, f"/v3/{method}", json.dumps(request), self.tls)
            return json.loads(body) if status == 200 else None

    def serves(self):
        return self.call("kv/range", key=encoded("any"))

    def leader_id(self):
        return self.call("maintenance/status").get("leader")

    def leads(self):
        status = self.call("maintenance/status")
        return status.get("leader") == status["header"]["member_id"]

    def keys(self, prefix):
        bounds = {"key": encoded(f"{prefix}/"), "range_end": encoded(f"{prefix}0")}
        found = self.call("kv/range", **bounds, keys_only=True).get("kvs", [])
        return [base64.b64decode(each["key"]).decode() for each in found]


class Cluster:
    def __init__(self, folder, size=3, authority=None, flags=()):
        self.scheme = "etcds" if authority else "etcd"
        self.members = [Member(folder / f"member{n}", authority) for n in range(size)]
        peers = ",".join(f"{each.folder.name}={each.peer_url}" for each in self.members)
        for each in self.members:
            each.flags += [f"--initial-cluster={peers}", *flags]

    def __enter__(self):
        try:
            self.revive()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for each in self.members:
            each.close()
            shutil.rmtree(each.folder, ignore_errors=True)

    def revive(self):
        """Starts or thaws every member, and waits until all of them serve."""
        for each in self.members:
            each.process.send_signal(signal.SIGCONT) if each.process else each.start()
        for each in self.members:
            wait_until(each.serves)

    def leader(self):
        return wait_until(lambda: next((m for m in self.members if m.process and m.leads()), None))

    def url(self, prefix, first=None):
        ordered = sorted(self.members, key=lambda each: each is not first)
        return f"{self.scheme}://{','.join(each.endpoint for each in ordered)}{prefix}"


class Relay(http.server.ThreadingHTTPServer):
    """An endpoint whose reply is `handle(path, body)`: a status and a body, or None to hang up."""

    def __init__(self, handle):
        self.connections = 0

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def setup(self):
                super().setup()
                self.server.connections += 1

            def do_POST(self):
                reply = handle(self.path, self.rfile.read(int(self.headers["Content-Length"])))
                self.close_connection = reply is None
                if reply:
                    self.send_response_only(reply[0])
                    self.send_header("Content-Length", str(len(reply[1])))
                    self.end_headers()
                    self.wfile.write(reply[1])

        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = endpoint_of(self.socket)
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
