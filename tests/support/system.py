"""Installs the programs that the demo and the tests need, saying so first."""

import asyncio
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ.get("ROCMIMG_DEV_HOME", Path.home() / ".cache" / "rocmimg-dev"))
#: A script for each engine, which runs a command with that engine and as its user.
LAUNCHERS = HOME / "engines"
SUDO = [] if os.geteuid() == 0 else ["sudo"]


def say(text):
    print(f"==> {text}", file=sys.stderr, flush=True)


def succeeds(*command):
    return (
        bool(shutil.which(command[0]))
        and subprocess.run(command, capture_output=True).returncode == 0
    )


def apt_install(*packages):
    def installed(package):
        query = subprocess.run(
            ["dpkg-query", "-Wf", "${db:Status-Status}", package], capture_output=True, text=True
        )
        return query.stdout == "installed"

    missing = [package for package in packages if not installed(package)]
    if not missing:
        return
    say(f"About to install from Debian: {' '.join(missing)}")
    apt = [*SUDO, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    # One unreachable third-party source fails the update; the install below is what has to work.
    subprocess.run([*apt, "update"], check=False)
    subprocess.run(
        [*apt, "install", "--no-install-recommends", *missing],
        check=True,
        stdout=subprocess.DEVNULL,
    )


def conda_create(prefix, specs, final_prefix=None):
    """Install conda-forge packages into `prefix`, ready to be moved to `final_prefix`."""
    say(f"About to install from conda-forge into {prefix}: {' '.join(specs)}")
    if shutil.which("micromamba"):
        relocate = ["--relocate-prefix", final_prefix] if final_prefix else []
        create = [
            "micromamba",
            "create",
            "-qy",
            "--override-channels",
            "-c",
            "conda-forge",
            "-p",
            prefix,
        ]
        subprocess.run([*create, *relocate, *specs], check=True)
        return

    import rattler

    async def create():
        records = await rattler.solve(
            ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(
            records, prefix, show_progress=False, alternative_target_prefix=final_prefix
        )

    asyncio.run(create())


def conda_tool(name):
    """The prefix of a conda-forge program, installed on first use."""
    prefix = HOME / "tools" / name.replace("=", "")
    if not (prefix / "ready").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        conda_create(prefix, [name])
        (prefix / "ready").touch()
    return prefix


def debian_mirror():
    """The mirror that this machine's apt uses."""
    subprocess.run([*SUDO, "apt-get", "-qq", "update"], check=False)
    query = ["apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    return (
        mirrors[0] if mirrors else sys.exit("apt knows no Debian mirror, and the tests need one.")
    )


def unpacked_from_debian(suite, *packages):
    """A folder with the files of another Debian suite's packages. apt's own state is kept."""
    home = HOME / "tools" / "-".join(["debian", suite, *packages])
    if (home / "ready").exists():
        return home / "root"
    say(f"About to unpack from Debian {suite} into {home}: {' '.join(packages)}")
    shutil.rmtree(home, ignore_errors=True)
    for folder in ("lists/partial", "cache/archives/partial", "empty"):
        (home / folder).mkdir(parents=True)
    (home / "status").touch()
    keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (home / "sources.list").write_text(
        f"deb [signed-by={keyring}] {debian_mirror()} {suite} main\n"
    )
    places = {
        "Etc::SourceList": "sources.list",
        "Etc::SourceParts": "empty",
        "State::Lists": "lists",
        "State::Status": "status",
        "Cache": "cache",
    }
    apt = ["apt-get", "-qq", *(f"-oDir::{key}={home / name}" for key, name in places.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", *packages], cwd=home, check=True)
    for package in home.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, home / "root"], check=True)
    (home / "ready").touch()
    return home / "root"


def write_launcher(path, variables, before=(), after=()):
    """A script that runs its arguments with these variables set."""
    command = [*before, "env", *(f"{name}={value}" for name, value in variables.items()), *after]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)
    return path
