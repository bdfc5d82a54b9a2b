"""A web server of files on this machine, which fails on demand."""

import io
import re
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PAGE = b"<!DOCTYPE html><title>Back soon</title>"


class Handler(SimpleHTTPRequestHandler):
    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.root)

    def send_head(self):
        server, asked = self.server, self.headers.get("Range", "")
        server.requests.append((self.command, self.path, asked))
        fault = server.fault(self.command, self.path, asked)
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "stall":
            server.closing.wait()
            return None
        if fault == "page":
            return self.answer(PAGE, {"Content-Type": "text/html", "Content-Length": len(PAGE)})
        if callable(fault):
            return self.answer(fault(Path(self.translate_path(self.path)).read_bytes()), {"ETag": "1"})
        path, span = Path(self.translate_path(self.path)), re.fullmatch(r"bytes=(\d+)-(\d+)", asked)
        if not (span and server.has_ranges and path.is_file()):
            return super().send_head()
        data = path.read_bytes()[int(span[1]) : int(span[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    def answer(self, data, headers):
        self.send_response(200)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        return io.BytesIO(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients that give up close their connections."""


@contextmanager
def serving(root):
    """`fault(method, path, range)` may return an HTTP status, "cut" to drop the connection halfway, "stall", "page",
    or a function of the file's bytes that gives what to send, with no length stated.
    """
    with Server(("127.0.0.1", 0), Handler) as server:
        server.root, server.url = root, f"http://127.0.0.1:{server.server_port}"
        server.requests, server.has_ranges, server.fault = [], True, lambda *_: None
        server.closing = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
