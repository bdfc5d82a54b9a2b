"""A web server of files on this machine, which fails on demand."""

import re
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(SimpleHTTPRequestHandler):
    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.root)

    def send_head(self):
        server, asked = self.server, self.headers.get("Range", "")
        server.requests.append((self.command, self.path, asked))
        fault = server.fault(self.command, self.path, asked)
        if isinstance(fault, int):
            return self.send_error(fault)
        path, span = Path(self.translate_path(self.path)), re.fullmatch(r"bytes=(\d+)-(\d+)", asked)
        if not (span and server.has_ranges and path.is_file()):
            return super().send_head()
        data = path.read_bytes()[int(span[1]) : int(span[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(root):
    """`fault(method, path, range)` may return an HTTP status, or "cut" to drop the connection halfway."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.root, server.url = root, f"http://127.0.0.1:{server.server_port}"
        server.requests, server.has_ranges, server.fault = [], True, lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
