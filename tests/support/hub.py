"""A loopback server that answers as the Hugging Face hub does, with a file server beside it."""

import hashlib
import json
import math
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

REPO = "owner/model"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class Hub:
    def __init__(self, folder):
        self.folder = folder  # The files of REPO.
        self.revisions = {"main": "a" * 40}
        self.requests = []
        self.sent = Counter()  # Bytes, by file.
        self.failures = []  # The status and headers of the next answers.
        self.file_failures = []
        self.cut_after = []  # The bytes at which the next downloads break off.
        self.token = None  # With one, the repository is gated.
        self.limit = None  # Requests, and the seconds that they are counted in.
        self.refused = 0
        self.clock = 0.0  # In seconds. Only a test moves it.
        self.ignores_ranges = False
        self.garbles = False
        self.url = self.files_url = ""
        self._window = (0.0, 0)
        self._lock = threading.Lock()

    def answer(self, request):
        """The status, headers and body."""
        with self._lock:
            self.requests.append(request)
            if request.path.startswith("/files/"):
                return (
                    (*self.file_failures.pop(0), b"") if self.file_failures else self._file(request, request.path[7:])
                )
            if self.failures:
                return *self.failures.pop(0), b""
            return self._over_limit() or self._from_repository(request)

    def _over_limit(self):
        if self.limit is None:
            return None
        (allowed, seconds), (ends, count), now = self.limit, self._window, self.clock
        ends, count = self._window = (now + seconds, 1) if now >= ends else (ends, count + 1)
        if count <= allowed:
            return None
        self.refused += 1
        return 429, {"RateLimit": f'"resolvers";r=0;t={math.ceil(ends - now)}'}, b""

    def _from_repository(self, request):
        is_listing = request.path.startswith("/api/")
        prefix = f"/api/models/{REPO}/revision/" if is_listing else f"/{REPO}/resolve/"
        if not request.path.startswith(prefix):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": str(request.headers)}, b""
        revision, _, name = map(unquote, request.path.removeprefix(prefix).partition("?")[0].partition("/"))
        commit = self.revisions.get(revision, revision)
        if commit not in self.revisions.values():
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if is_listing:
            files = [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]
            listing = {"id": REPO, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return 200, {"Content-Type": "application/json"}, json.dumps(listing).encode()
        if not (self.folder / name).is_file():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        data = (self.folder / name).read_bytes()
        if name.endswith(".json"):
            status, headers, body = self._file(request, name)
            git_hash = hashlib.new("sha1" if len(commit) == 40 else "sha256", b"blob %d\0" % len(data) + data)
            return status, headers | {"X-Repo-Commit": commit, "ETag": f'"{git_hash.hexdigest()}"'}, body
        linked = {"X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
        return 302, {"X-Repo-Commit": commit, "Location": f"{self.files_url}/files/{name}", **linked}, b""

    def _file(self, request, name):
        data = (self.folder / name).read_bytes()
        start = 0 if self.ignores_ranges else int(request.headers.get("range", "bytes=0-")[6:-1])
        body, headers = data[start:], {"Content-Length": len(data) - start}
        if request.method == "GET":
            body = body[: self.cut_after.pop(0)] if self.cut_after else body
            self.sent[name] += len(body)
        return 206 if start else 200, headers, body[::-1] if self.garbles else body


@contextmanager
def serving_hub(folder):
    hub = Hub(folder)

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            status, headers, body = hub.answer(Request(self.command, self.path, headers))
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_GET = do_HEAD = answer  # noqa: N815

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as api, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as files:
        hub.url, hub.files_url = (f"http://127.0.0.1:{server.server_port}" for server in (api, files))
        for server in (api, files):
            threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield hub
        finally:
            api.shutdown()
            files.shutdown()
