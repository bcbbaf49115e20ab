"""A web server on loopback that a test scripts: a proxy that mistreats requests, or a mock."""

import contextlib
import http.client
import http.server
import sys
import threading
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut: bool = False  # Hangs up halfway through the body.


def error(status, code, message=""):
    return Reply(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


class Request:
    def __init__(self, handler):
        self.method, self.target, self.headers = handler.command, handler.path, handler.headers
        self.path, query = urlsplit(self.target)[2:4]
        self.query = dict(parse_qsl(query, keep_blank_values=True))
        self.body = handler.rfile.read(int(self.headers.get("Content-Length", 0)))

    @property
    def step(self):
        """What it does, in a word."""
        if "uploadId" in self.query:
            return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[self.method]
        if "uploads" in self.query:
            return "begin" if self.method == "POST" else "uploads"
        if "/." in self.path:
            return "hidden"
        if self.query:
            return "delete" if "delete" in self.query else "list"
        return self.method.lower()

    def forward(self, server):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, 60)) as line:
            line.request(self.method, self.target, self.body, dict(self.headers))
            reply = line.getresponse()
            framing = ("content-length", "transfer-encoding", "connection")
            headers = {k: v for k, v in reply.getheaders() if k.lower() not in framing}
            return Reply(reply.status, reply.read(), headers)


class Scripted(http.server.ThreadingHTTPServer):
    """Its reply is `handle(request)`, or it hangs up if that is None."""

    request_queue_size = 128

    def __init__(self, handle, tls=None):
        self.handle, self.seen = handle, []

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def serve(self):
                request = Request(self)
                self.server.seen.append(request)
                reply = self.server.handle(request)
                self.close_connection = reply is None or reply.cut
                if reply:
                    self.send_response_only(reply.status)
                    for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
                        self.send_header(name, value)
                    self.end_headers()
                    if self.command != "HEAD":
                        self.wfile.write(reply.body[: len(reply.body) // 2 if reply.cut else None])

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        """Clients and servers are killed on purpose."""
        if not isinstance(sys.exception(), OSError | http.client.HTTPException):
            super().handle_error(*arguments)

    def steps(self):
        return [each.step for each in self.seen]


class Proxy(Scripted):
    def __init__(self, server, tls=None):
        self.faults, self._lock = [], threading.Lock()
        self.forward = lambda request: request.forward(server)
        super().__init__(self._treat, tls)

    def next(self, step, *faults):
        """The next requests of that kind each meet one: a reply, or a function that gives it."""
        self.faults += [(step, each) for each in faults]

    def lose_reply(self, request):
        self.forward(request)

    def cut_reply(self, request):
        reply = self.forward(request)
        reply.cut = True
        return reply

    def _treat(self, request):
        with self._lock:
            due = next((each for each in self.faults if each[0] == request.step), None)
            if due:
                self.faults.remove(due)
        fault = due[1] if due else self.forward
        return fault(request) if callable(fault) else fault
