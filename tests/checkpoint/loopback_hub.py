"""A model hub on loopback, which by default is a bare mirror: no listings and no error codes."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

NAME = "owner/model"
LISTING = "the listing"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.name = NAME
        self.commits, self.branches = {}, {}
        self.others = {}  # the branches of further repositories, by name
        self.full = False  # whether it has listings and error codes, as huggingface.co does
        self.serves_commits = True
        self.ranges = True  # whether it serves the start of a file alone
        self.lacking = 404  # the status for a file that it lacks
        self.token = None  # which a gated model asks for
        self.failing = {}  # a status by file name, or None to hang up
        self.before = lambda filename: None
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder, branch="main", name=None):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        files = (path for path in folder.rglob("*") if path.is_file())
        self.commits[commit] = {f.relative_to(folder).as_posix(): f.read_bytes() for f in files}
        (self.others.setdefault(name, {}) if name else self.branches)[branch] = commit
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def serving(tmp_path, monkeypatch):
    """A hub that the client is pointed at, with an empty cache and no token."""
    hub = Hub()
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    retry_at_once = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr(huggingface_hub.utils._http, "time", retry_at_once)
    yield hub
    hub.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(?:/api/models)?/(\w+/[\w-]+)/(resolve|tree)/([^/]+)/?(.*)", path)
        if not match:
            return self.refuse(404)
        name, route, revision, filename = match.groups()
        wanted = LISTING if route == "tree" else filename
        hub.before(wanted)
        if wanted in hub.failing:
            return hub.failing[wanted] and self.answer(hub.failing[wanted])
        if name != hub.name and name not in hub.others:
            return self.refuse(401 if hub.full else 404, "RepoNotFound")
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.refuse(401, "GatedRepo")
        branches = hub.others.get(name, hub.branches)
        commit = branches.get(revision, hub.serves_commits and revision)
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        if route == "tree":
            inside = [each for each in files if not filename or each.startswith(f"{filename}/")]
            if not (hub.full and inside):
                return self.refuse(404, "EntryNotFound")
            entries = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in inside]
            return self.answer(200, json.dumps(entries).encode())
        headers = {"X-Repo-Commit": commit}
        if filename not in files:
            return self.refuse(hub.lacking, "EntryNotFound", headers)
        if head := re.fullmatch(r"bytes=0-(\d+)", self.headers["Range"] or ""):
            whole = files[filename]
            return self.answer(*((206, whole[: int(head[1]) + 1]) if hub.ranges else (200, whole)))
        if self.command == "GET":
            hub.downloads.append(filename)
        headers["ETag"] = f'"{hashlib.sha256(files[filename]).hexdigest()}"'
        return self.answer(200, files[filename], headers)

    do_HEAD = do_GET

    def refuse(self, status, code="", headers=()):
        self.answer(
            status, b"", {"X-Error-Code": code, **dict(headers)} if self.server.full else ()
        )

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
