"""Runs a command with container engines and stand-in bases at hand.

A running engine is used as it is. Otherwise a private one is started, and stopped afterwards; its images stay under
ROCMIMG_DEV_HOME for the next run.
"""

import argparse
import contextlib
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.standin import images
from tests.support.system import HOME, SUDO, apt_install, conda_tool, say, succeeds


def add_to_path(folder):
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


@contextlib.contextmanager
def private_docker():
    os.environ["PATH"] += f"{os.pathsep}/usr/sbin"
    if not shutil.which("dockerd"):
        apt_install("docker.io")
    if not shutil.which("docker"):
        apt_install("docker-cli")  # a package of its own from Debian 13
    if succeeds("docker", "info"):  # systemd started it on installation
        yield
        return
    with tempfile.TemporaryDirectory(prefix="rocmimg-", ignore_cleanup_errors=True) as run:
        os.environ["DOCKER_HOST"] = f"unix://{run}/docker.sock"
        os.environ.pop("DOCKER_CONTEXT", None)
        log = HOME / "dockerd.log"
        say(f"Starting a private Docker daemon at {os.environ['DOCKER_HOST']}; it logs to {log}")
        options = [f"--data-root={HOME}/docker", f"--exec-root={run}/exec", f"--pidfile={run}/pid"]
        options += ["--iptables=false", "--ip-forward=false", "--ip-masq=false", "--bridge=none"]
        options += [f"--group={os.getegid()}", f"--host={os.environ['DOCKER_HOST']}"]
        with log.open("w") as output:
            # Its own process group, so that Ctrl-C lets the command clean up before the daemon goes.
            daemon = subprocess.Popen([*SUDO, "dockerd", *options], stdout=output, stderr=output, preexec_fn=os.setpgrp)
        try:
            deadline = time.monotonic() + 90
            while not succeeds("docker", "info"):
                if daemon.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"Docker did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.3)
            yield
        finally:
            say("Stopping the private Docker daemon")
            if daemon.poll() is None:
                subprocess.run([*SUDO, "kill", str(daemon.pid)], check=True)
            daemon.wait(120)


def provide_buildx():
    if succeeds("docker", "buildx", "version"):
        return
    plugins = HOME / "docker-config" / "cli-plugins"
    plugins.mkdir(parents=True, exist_ok=True)
    link = plugins / "docker-buildx"
    link.unlink(missing_ok=True)
    link.symlink_to(conda_tool("docker-buildx") / "bin" / "docker-buildx")
    os.environ["DOCKER_CONFIG"] = str(plugins.parent)


def provide_podman():
    if succeeds("podman", "info"):
        return
    prefix = conda_tool("podman")
    home = HOME / "podman"
    (home / "bin").mkdir(parents=True, exist_ok=True)
    limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    ulimits = [f"{name}={resource.getrlimit(key)[1]}:{resource.getrlimit(key)[1]}" for name, key in limits.items()]
    (home / "containers.conf").write_text(
        f"[containers]\ndefault_ulimits = {ulimits}\n"
        # crun refuses hybrid cgroups.
        f'[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n'
        f'helper_binaries_dir = ["{prefix}/lib/podman", "{prefix}/bin"]\n'
    )
    (home / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{home}/storage"\nrunroot = "{home}/run"\n'
    )
    # A mistyped name must fail here rather than reach a public registry.
    (home / "registries.conf").write_text(
        'unqualified-search-registries = []\n[[registry]]\nlocation = "docker.io"\nblocked = true\n'
        '[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n'
    )
    (home / ".config" / "containers").mkdir(parents=True, exist_ok=True)
    shutil.copy(prefix / "etc" / "containers" / "policy.json", home / ".config" / "containers")
    settings = {
        "CONTAINERS_CONF": home / "containers.conf",
        "CONTAINERS_STORAGE_CONF": home / "storage.conf",
        "CONTAINERS_REGISTRIES_CONF": home / "registries.conf",
        "HOME": home,
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
    }
    launcher = home / "bin" / "podman"
    command = ["env", *(f"{name}={value}" for name, value in settings.items()), f"{prefix}/bin/podman"]
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    launcher.chmod(0o755)
    add_to_path(launcher.parent)
    subprocess.run(["podman", "info"], check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def tidying(engine):
    """Removes the tags that the tests made. Layers and caches go too, if the engine is our private one."""

    def output(*arguments):
        return subprocess.run([engine, *arguments], capture_output=True, text=True, check=True).stdout

    def tags():
        return set(output("images", "--format={{.Repository}}:{{.Tag}}").split())

    before = tags()
    yield
    say(f"Removing the tests' images from {engine}")
    made = [tag for tag in tags() - before if tag.startswith(("localhost/rocmimg", "127.0.0.1:")) and "<" not in tag]
    if made:
        output("rmi", *made)
    if str(HOME) in output("info"):
        output("system", "prune", "--force")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--standin", action="append", default=[], choices=images.NAMES)
    parser.add_argument("--everything", action="store_true", help="both engines and every stand-in")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    HOME.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    add_to_path(Path(sys.executable).parent)

    with contextlib.ExitStack() as stack:
        engine = "docker"
        if not succeeds("docker", "info"):
            if succeeds("podman", "info") and not options.everything:
                engine = "podman"
            else:
                stack.enter_context(private_docker())
        if engine == "docker":
            provide_buildx()
        for name in ["wheels"] if options.everything else options.standin:
            images.ensure(name, engine)
        if options.everything:
            apt_install("git", "procps", "docker-registry", "squashfs-tools")
            provide_podman()
            with ThreadPoolExecutor(1) as pool:
                copied = pool.submit(images.copy_to_podman, "wheels")
                for name in images.NAMES:
                    images.ensure(name)
                for tool in ("crane", "actionlint", "apptainer"):
                    os.environ["PATH"] += f"{os.pathsep}{conda_tool(tool)}/bin"
                copied.result()
            for name in ("docker", "podman"):
                stack.enter_context(tidying(name))
        return subprocess.run(options.command).returncode


if __name__ == "__main__":
    sys.exit(main())
