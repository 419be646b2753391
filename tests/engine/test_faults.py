"""Trouble around the build: each kind gets its exit code and a next step."""

import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.containers import ROCMIMG, docker, rocmimg, shell


def test_engine_that_is_missing_or_stopped(app, tmp_path):
    project = app()
    missing = project.build(env=os.environ | {"PATH": str(tmp_path)}, status=4)
    for words in ("docker: not installed", "podman: not installed", "next: Install"):
        assert words in missing.err
    stopped = project.build(
        "--engine=docker", env=os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/none"}, status=4
    )
    assert "no container engine answers" in stopped.err


class Relay:
    """Stands between the client and the daemon, so that the daemon can vanish unharmed."""

    def __init__(self, path, target):
        self.listener = socket.socket(socket.AF_UNIX)
        self.open = []
        self.listener.bind(str(path))
        self.listener.listen()
        threading.Thread(target=self.serve, args=(target,), daemon=True).start()

    def serve(self, target):
        def pump(source, sink):
            try:
                while data := source.recv(1 << 16):
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)
            except OSError:
                return  # cut

        while True:
            try:
                client, _ = self.listener.accept()
            except OSError:
                return  # cut
            daemon = socket.socket(socket.AF_UNIX)
            daemon.connect(target)
            self.open += [client, daemon]
            for pair in ((client, daemon), (daemon, client)):
                threading.Thread(target=pump, args=pair, daemon=True).start()

    def cut(self):
        for end in (self.listener, *self.open):
            end.shutdown(socket.SHUT_RDWR)
            end.close()


def test_engine_that_dies_mid_build(app, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "relay"
    relay = Relay(
        path,
        docker("context", "inspect", "--format={{.Endpoints.docker.Host}}").removeprefix("unix://"),
    )
    project = app(recipe={"shell": [{"run": "echo now waiting; sleep 120", "when": "before"}]})
    command = [*ROCMIMG, "build", *map(str, project.flags()), "--verbose", "--engine=docker"]
    env = os.environ | {"DOCKER_HOST": f"unix://{path}"}
    with subprocess.Popen(
        command, env=env, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    ) as build:
        assert any("now waiting" in line for line in build.stderr)
        relay.cut()
        rest = build.stderr.read()
    assert build.returncode == 4
    assert "the engine stopped during the build" in rest
    assert "next: Start it" in rest


def test_index_that_goes_down_between_lock_and_build(app, index, monkeypatch):
    index.wheel(name := f"new{os.urandom(4).hex()}", "1.0")
    project = app(name)
    rocmimg("lock", *project.flags())
    index.close()
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    assert "next: Check the network" in project.build("--locked", status=4).err


def test_registry_that_is_down_and_base_that_is_absent(app):
    assert "cannot pull 127.0.0.1:1/base:1" in app(base="127.0.0.1:1/base:1").build(status=4).err
    assert "never pulled" in app(base="localhost/rocmimg-absent:1").build(status=2).err


def test_disk_that_fills_in_a_step(app):
    ran = app(recipe={"shell": [{"run": "echo data > /dev/full", "when": "before"}]}).build(
        status=4
    )
    assert "disk is full" in ran.err


def test_two_builds_at_once_then_a_damaged_cache(app, index, tmp_path):
    index.wheel("small", "1.0")
    project = app("small", recipe={"imports": ["small"]})
    env = os.environ | {"ROCMIMG_CACHE_DIR": str(tmp_path / "cache")}
    with ThreadPoolExecutor(2) as pool:
        ids = {
            ran.json["images"][0]["id"]
            for ran in pool.map(lambda _: project.build(env=env), range(2))
        }
    assert len(ids) == 1
    for path in (tmp_path / "cache").rglob("*"):
        if path.is_file() and not path.is_symlink():
            path.write_bytes(b"\xff damaged")
    assert project.build(env=env).checks["protected-files"]["status"] == "passed"
    assert shell(project.tag, "python -c 'import small; print(small.__version__)'") == "1.0"


def test_edit_that_keeps_size_and_mtime_still_reaches_the_image(app):
    project = app(recipe={"imports": ["app"]}, name="app", files={"note": "one"})
    first = project.build().json["images"][0]["id"]
    assert project.build().json["images"][0]["id"] == first
    note = project.folder / "note"
    before = note.stat()
    note.write_text("two")
    os.utime(note, ns=(before.st_atime_ns, before.st_mtime_ns))
    project.build()
    assert shell(project.tag, "cat note") == "two"
    docker("rmi", project.tag)
    project.build()
    assert shell(project.tag, "cat note") == "two"
