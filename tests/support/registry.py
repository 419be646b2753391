"""A real docker-registry on loopback."""

import base64
import contextlib
import http.client
import http.server
import json
import os
import threading
import time
from pathlib import Path

import bcrypt

from tests.support.daemons import free_ports, running
from tests.support.packages import Server, write_files

USER = "builder"
PASSWORD = "registry-password-5f3a"


@contextlib.contextmanager
def real_registry(folder, login=False, tls=None):
    """Gives HOST:PORT. Every request is in `folder`/log. `tls` is that section of its settings."""
    folder.mkdir(parents=True, exist_ok=True)
    (port,) = free_ports(1)
    config = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    if tls:
        config["http"]["tls"] = tls
    if login:
        (folder / "htpasswd").write_bytes(
            USER.encode() + b":" + bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4))
        )
        config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
    (folder / "config.yml").write_text(json.dumps(config))
    with running(["docker-registry", "serve", folder / "config.yml"], folder / "log") as server:
        while "listening on" not in (folder / "log").read_text():
            assert server.poll() is None, (folder / "log").read_text()
            time.sleep(0.05)
        yield f"127.0.0.1:{port}"


def auth_entry(host):
    return {"auths": {host: {"auth": base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()}}}


def logged_in(folder, host):
    """An environment whose Docker settings hold the login, and still find buildx."""
    write_files(folder, {"config.json": json.dumps(auth_entry(host))})
    plugins = Path(os.environ.get("DOCKER_CONFIG", Path.home() / ".docker"), "cli-plugins")
    if plugins.exists():
        (folder / "cli-plugins").symlink_to(plugins)
    return os.environ | {"DOCKER_CONFIG": str(folder)}


@contextlib.contextmanager
def strict_front(registry, refuse):
    """Gives HOST:PORT of a proxy for `registry`, which behaves as a hosted service does.

    `refuse` is given a request's method and path and whether the registry has that path, and
    returns a status with which to refuse it, or None.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        # Engines try TLS first, and fall back only on an answer with a status line.
        default_request_version = "HTTP/1.0"

        def log_message(self, *_):
            pass

        def forward(self, method, body=b""):
            connection = http.client.HTTPConnection(registry)
            connection.request(
                method, self.path, body, {**self.headers, "Content-Length": str(len(body))}
            )
            return connection.getresponse()

        def read_body(self):
            if self.headers.get("Transfer-Encoding") != "chunked":
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            del self.headers["Transfer-Encoding"]
            chunks = []
            while size := int(self.rfile.readline(), 16):
                chunks.append(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
            return b"".join(chunks)

        def do_GET(self):
            body = self.read_body()
            exists = "/manifests/" in self.path and self.forward("HEAD").status == 200
            if status := refuse(self.command, self.path, exists):
                content = json.dumps(
                    {"errors": [{"code": "DENIED", "message": "refused by policy"}]}
                ).encode()
                headers = [("Content-Type", "application/json"), ("Content-Length", len(content))]
            else:
                answer = self.forward(self.command, body)
                status = answer.status
                content = answer.read()
                headers = [pair for pair in answer.getheaders() if pair[0] != "Transfer-Encoding"]
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
