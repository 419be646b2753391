"""Starts private Docker daemons: Debian's own, and a current one on the containerd store."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.system import (
    HOME,
    SUDO,
    apt_install,
    conda_tool,
    say,
    succeeds,
    unpacked_from_debian,
)

#: Debian's next release. Its Docker and containerd run on the stable release's libraries, and its
#: runc does not.
CURRENT_SUITE = "forky"
#: Before 0.36, buildx reports an id that the containerd store does not know.
BUILDX = "docker-buildx=0.34.1"


def _install_debians():
    os.environ["PATH"] += f"{os.pathsep}/usr/sbin"
    if not shutil.which("dockerd"):
        apt_install("docker.io")
    if not shutil.which("docker"):
        apt_install("docker-cli")  # a package of its own from Debian 13


@contextlib.contextmanager
def _daemon(name, path, settings):
    """Gives the daemon's address. Its images stay under HOME for the next run."""
    with tempfile.TemporaryDirectory(prefix="rocmimg-", ignore_cleanup_errors=True) as run:
        address = f"unix://{run}/docker.sock"
        log = HOME / f"{name}.log"
        say(f"Starting a private Docker daemon at {address}; it logs to {log}")
        Path(run, "daemon.json").write_text(json.dumps(settings))
        command = [*SUDO, "env", f"PATH={path}", "dockerd", f"--config-file={run}/daemon.json"]
        command += [f"--data-root={HOME}/{name}", f"--exec-root={run}/exec", f"--pidfile={run}/pid"]
        command += [
            "--iptables=false",
            "--ip6tables=false",
            "--ip-forward=false",
            "--ip-masq=false",
            "--bridge=none",
        ]
        command += [f"--group={os.getegid()}", f"--host={address}"]
        with log.open("w") as output:
            # Its own process group, so that on Ctrl-C the command cleans up before the daemon goes.
            daemon = subprocess.Popen(command, stdout=output, stderr=output, preexec_fn=os.setpgrp)
        try:
            deadline = time.monotonic() + 90
            while not succeeds("docker", f"--host={address}", "info"):
                if daemon.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"Docker did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.3)
            yield address
        finally:
            say(f"Stopping the private Docker daemon at {address}")
            if daemon.poll() is None:
                subprocess.run([*SUDO, "kill", str(daemon.pid)], check=True)
            daemon.wait(120)


def _client_settings():
    """A folder for DOCKER_CONFIG that has buildx."""
    plugins = HOME / "docker-config" / "cli-plugins"
    plugins.mkdir(parents=True, exist_ok=True)
    link = plugins / "docker-buildx"
    link.unlink(missing_ok=True)
    link.symlink_to(conda_tool(BUILDX) / "bin" / "docker-buildx")
    return str(plugins.parent)


@contextlib.contextmanager
def any_docker():
    """Gives the variables that reach a running Docker, or else a private one from Debian."""
    if not succeeds("docker", "info"):
        _install_debians()
    variables = (
        {} if succeeds("docker", "buildx", "version") else {"DOCKER_CONFIG": _client_settings()}
    )
    if succeeds("docker", "info"):  # systemd may have started it on installation
        yield variables
        return
    with _daemon("docker", os.environ["PATH"], {}) as address:
        yield variables | {"DOCKER_HOST": address, "DOCKER_CONTEXT": ""}


@contextlib.contextmanager
def containerd_docker():
    """Gives the variables that reach a private, current Docker with the containerd image store."""
    _install_debians()  # for runc and the client
    root = unpacked_from_debian(CURRENT_SUITE, "docker.io", "containerd")
    path = os.pathsep.join([f"{root}/usr/sbin", f"{root}/usr/bin", os.environ["PATH"]])
    # The namespace keeps it apart from another Docker that uses the machine's containerd.
    settings = {"features": {"containerd-snapshotter": True}, "containerd-namespace": "rocmimg-dev"}
    with _daemon("docker-containerd", path, settings) as address:
        yield {"DOCKER_HOST": address, "DOCKER_CONTEXT": "", "DOCKER_CONFIG": _client_settings()}
