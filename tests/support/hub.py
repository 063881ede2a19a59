"""A stand-in for the Hugging Face hub on loopback, with private and gated models and more than one revision."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

TOKEN = "hf_test_token"
UNNEEDED = (
    "pytorch_model.bin",
    "consolidated.safetensors",
    "original/model.safetensors",
    "original/config.json",
    "metal/model.bin",
    "onnx/model.onnx",
    "onnx/config.json",
    "merges.txt",
    "a.py",
)
_LISTING = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.requests, self.downloads = {}, [], []
        self.listing_seconds = 0
        self.lists_sizes = self.serves_ranges = True  # Some mirrors do not.
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(home), "HF_HUB_OFFLINE": "0"}
        self.env |= {"HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, repo, folder, revision="main", extra_files=()):
        """Models of the owners `private` and `gated` need the token."""
        files = {file.name: file.read_bytes() for file in folder.iterdir()} | dict.fromkeys(extra_files, b"unused")
        commit = hashlib.sha1(f"{repo}@{revision}".encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys((revision, commit), (commit, files)))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        match = _LISTING.fullmatch(path) or _FILE.fullmatch(path)
        authorized = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if not match or match["repo"] not in self.server.repos or (path.count("private/") and not authorized):
            return self._refuse(404, "RepoNotFound")
        if (revision := match["revision"] or "main") not in self.server.repos[match["repo"]]:
            return self._refuse(404, "RevisionNotFound")
        commit, files = self.server.repos[match["repo"]][revision]
        if match.re is _LISTING:
            time.sleep(self.server.listing_seconds)
            sizes = {name: len(data) if self.server.lists_sizes else None for name, data in files.items()}
            siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
            return self._send(200, json.dumps({"id": match["repo"], "sha": commit, "siblings": siblings}).encode(), {})
        if match["repo"].startswith("gated/") and not authorized:
            return self._refuse(401, "GatedRepo")
        if (data := files.get(match["file"])) is None:
            return self._refuse(404, "EntryNotFound")
        if self.server.serves_ranges and (part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self._send(206, data[int(part[1]) : int(part[2]) + 1], {})
        if self.command == "GET":
            self.server.downloads.append(f"{match['repo']}/{match['file']}")
        return self._send(200, data, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _refuse(self, status, code):
        self._send(status, b"{}", {"X-Error-Code": code})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
