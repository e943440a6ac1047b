"""A model hub on loopback, which answers what huggingface_hub asks in order to download."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit


class Hub:
    def __init__(self, home):
        self.home, self.commits, self.main, self.listed = home, {}, None, None
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.hub = self
        threading.Thread(target=self.server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def push(self, folder):
        """Make a folder's files the new `main` of every repository."""
        self.main = self.listed = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        self.commits[self.main] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return self.main

    def run(self, code, **environment):
        """The last line that Python prints, in a new process that knows this hub only."""
        ours = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server.server_port}", "HF_HOME": str(self.home)}
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | ours | environment
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[-1]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        match urlsplit(self.path).path.strip("/").split("/"):
            case ["api", "models", _, _, "tree", revision] if revision in hub.commits:
                files = hub.commits[revision].items()
                self.reply([{"type": "file", "path": n, "size": len(data), "oid": etag(data)} for n, data in files])
            case ["api", "models", owner, name, "revision", revision]:
                self.reply({"id": f"{owner}/{name}", "sha": hub.listed if revision == "main" else revision})
            case [_, _, "resolve", revision, *parts]:
                commit = hub.main if revision == "main" else revision
                if (data := hub.commits[commit].get("/".join(parts))) is None:
                    self.reply(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
                else:
                    self.reply(data, 200, {"ETag": f'"{etag(data)}"', "X-Repo-Commit": commit})
            case _:
                self.reply(b"", 404)

    do_HEAD = do_GET

    def reply(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *args):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()
