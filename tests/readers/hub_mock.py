"""As much of the Hub's HTTP interface as `datasets` needs to load a repository of files."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT, OLD_COMMIT = "a" * 40, "b" * 40
_ADDRESS = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?")


class Handler(BaseHTTPRequestHandler):
    commit = COMMIT

    def answer(self):
        address = urlsplit(self.path)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        match = _ADDRESS.fullmatch(unquote(address.path))
        if not match or not (repository := self.server.root / match[1]).is_dir():
            return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        # The folder `OWNER/NAME@v1` is the revision v1.
        self.commit = OLD_COMMIT if match[3] in ("v1", OLD_COMMIT) else COMMIT
        repository = repository.with_name(f"{repository.name}@v1") if self.commit == OLD_COMMIT else repository
        if match[3] not in (None, "main", "v1", COMMIT, OLD_COMMIT):
            return self.send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        action, path = match[2], repository / (match[4] or "")

        def entry(each):
            kind = "directory" if each.is_dir() else "file"
            return {"type": kind, "path": str(each.relative_to(repository)), "size": each.stat().st_size, "oid": COMMIT}

        if not path.exists():
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        if action == "resolve":
            data = path.read_bytes()
            headers = {"ETag": hashlib.sha256(data).hexdigest()}
            if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                return self.send(206, data[int(span[1]) : int(span[2] or len(data)) + 1], headers)
            return self.send(200, data, headers)
        if action == "tree":
            reply = list(
                map(entry, sorted(path.rglob("*") if "recursive=true" in self.path.lower() else path.iterdir()))
            )
        elif action == "paths-info":
            reply = [entry(repository / name) for name in parse_qs(sent)["paths"] if (repository / name).exists()]
        else:
            reply = {"id": match[1], "sha": self.commit}
        self.send(200, json.dumps(reply).encode(), {})

    do_GET = do_HEAD = do_POST = answer

    def send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": self.commit, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(root):
    """Serve each folder `root/OWNER/NAME` as a data set, and yield the address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
