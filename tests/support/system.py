"""Installs the programs that the demo and the tests need, saying so first."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ.get("ROCMIMG_DEV_HOME", Path.home() / ".cache" / "rocmimg-dev"))
SUDO = [] if os.geteuid() == 0 else ["sudo"]


def say(text):
    print(f"==> {text}", file=sys.stderr, flush=True)


def succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def apt_install(*packages):
    def installed(package):
        query = subprocess.run(["dpkg-query", "-Wf", "${db:Status-Status}", package], capture_output=True, text=True)
        return query.stdout == "installed"

    missing = [package for package in packages if not installed(package)]
    if not missing:
        return
    say(f"About to install from Debian: {' '.join(missing)}")
    apt = [*SUDO, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    # One unreachable third-party source fails the update; the install below is what has to work.
    subprocess.run([*apt, "update"], check=False)
    subprocess.run([*apt, "install", "--no-install-recommends", *missing], check=True, stdout=subprocess.DEVNULL)


def conda_create(prefix, specs, final_prefix=None):
    """Install conda-forge packages into `prefix`, ready to be moved to `final_prefix`."""
    say(f"About to install from conda-forge into {prefix}: {' '.join(specs)}")
    if shutil.which("micromamba"):
        relocate = ["--relocate-prefix", final_prefix] if final_prefix else []
        create = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge", "-p", prefix]
        subprocess.run([*create, *relocate, *specs], check=True)
        return

    import rattler

    async def create():
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=False, alternative_target_prefix=final_prefix)

    asyncio.run(create())


def conda_tool(name):
    """The prefix of a conda-forge program, installed on first use."""
    prefix = HOME / "tools" / name.replace("=", "")
    if not (prefix / "ready").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        conda_create(prefix, [name])
        (prefix / "ready").touch()
    return prefix
