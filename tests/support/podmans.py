"""Sets up a current Podman for whoever runs the tests, and Podman 4 for a user without root."""

import contextlib
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.system import HOME, SUDO, apt_install, conda_tool, say, succeeds, write_launcher

ROOTLESS_UID = 54321
ROOTLESS_USER = "rocmimg-test"


def _present_limits():
    """As root, Podman asks for higher limits than some machines allow."""
    limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    return [
        f"{name}={resource.getrlimit(key)[1]}:{resource.getrlimit(key)[1]}"
        for name, key in limits.items()
    ]


def _configure(home, prefix, ulimits=None):
    """Write Podman's settings into a home folder, and return the variables that select them."""
    limits = f"[containers]\ndefault_ulimits = {ulimits}\n" if ulimits else ""
    (home / ".config" / "containers").mkdir(parents=True, exist_ok=True)
    (home / "containers.conf").write_text(
        f"{limits}"
        # crun refuses hybrid cgroups.
        f'[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n'
        f'helper_binaries_dir = ["{prefix}/lib/podman", "{prefix}/bin"]\n'
        f'[network]\nnetwork_config_dir = "{home}/networks"\n'
    )
    (home / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{home}/storage"\nrunroot = "{home}/run"\n'
    )
    # A mistyped name must fail here rather than reach a public registry.
    (home / "registries.conf").write_text(
        'unqualified-search-registries = []\n[[registry]]\nlocation = "docker.io"\nblocked = true\n'
        '[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n'
    )
    shutil.copy(prefix / "etc" / "containers" / "policy.json", home / ".config" / "containers")
    return {
        "CONTAINERS_CONF": home / "containers.conf",
        "CONTAINERS_STORAGE_CONF": home / "storage.conf",
        "CONTAINERS_REGISTRIES_CONF": home / "registries.conf",
        "HOME": home,
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
    }


def any_podman():
    """The variables that reach a working Podman, or else conda-forge's."""
    if succeeds("podman", "info"):
        return {}
    prefix = conda_tool("podman")
    home = HOME / "podman"
    variables = _configure(home, prefix, _present_limits())
    launcher = write_launcher(home / "bin" / "podman", variables, after=[f"{prefix}/bin/podman"])
    subprocess.run([launcher, "info"], check=True, stdout=subprocess.DEVNULL)
    return {"PATH": f"{launcher.parent}{os.pathsep}{os.environ['PATH']}"}


def _mounts(scratch, needed):
    """Mount commands that add the user, and let them reach `needed` folders in a private one."""
    additions = {
        "passwd": f"{ROOTLESS_USER}:x:{ROOTLESS_UID}:{ROOTLESS_UID}::{scratch}/home:/bin/sh\n",
        "group": f"{ROOTLESS_USER}:x:{ROOTLESS_UID}:\n",
        "subuid": f"{ROOTLESS_USER}:5000000:65536\n",
        "subgid": f"{ROOTLESS_USER}:5000000:65536\n",
    }
    for name, line in additions.items():
        (scratch / name).write_text(Path("/etc", name).read_text() + line)
        yield ["--bind", scratch / name, f"/etc/{name}"]
    # `run --ipc=host` shares this folder, which an init system would have mounted. /dev itself
    # gains the empty folder.
    if not os.path.ismount("/dev/mqueue"):
        yield ["--mkdir", "--types=mqueue", "mqueue", "/dev/mqueue"]
    private = sorted(
        {folder for path in needed for folder in path.parents if not folder.stat().st_mode & 0o001}
    )
    kept = {path: f"/run/rocmimg-kept/{number}" for number, path in enumerate(needed)}
    yield ["--types=tmpfs", "tmpfs", "/run"]
    for path, place in kept.items():
        yield ["--mkdir", "--bind", path, place]
    for folder in private:
        yield ["--mkdir", "--types=tmpfs", "--options=mode=755", "tmpfs", folder]
    for path, place in kept.items():
        yield ["--mkdir", "--bind", place, path]


@contextlib.contextmanager
def rootless_podman4():
    """Gives the variables and the start of a command that run a program as Podman 4's user.

    The user has no root, and exists only in a private mount namespace, so the machine's accounts
    and permissions stay as they are.
    """
    apt_install("uidmap")  # runc came with Docker
    prefix = conda_tool("podman=4.8.1")
    scratch = HOME / "rootless"
    subprocess.run([*SUDO, "rm", "-rf", scratch], check=True)
    home = scratch / "home"
    (home / "runtime").mkdir(parents=True, mode=0o700)
    variables = _configure(home, prefix) | {
        "XDG_RUNTIME_DIR": f"/run/user/{ROOTLESS_UID}",
        "USER": ROOTLESS_USER,
    }
    subprocess.run([*SUDO, "chown", "-R", f"{ROOTLESS_UID}:{ROOTLESS_UID}", home], check=True)

    say(f"Starting rootless Podman 4 as {ROOTLESS_USER}, in a private mount namespace")
    hold = [*SUDO, "unshare", "--mount", "--propagation=private", "sh", "-c", "echo $$; exec cat"]
    with subprocess.Popen(
        hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, preexec_fn=os.setpgrp
    ) as holder:
        sudo = [*SUDO, "--preserve-env"] if SUDO else []
        enter = [*sudo, "nsenter", f"--target={int(holder.stdout.readline())}", "--mount"]
        programs = [Path(sys.base_prefix), Path(sys.prefix), Path(__file__).parents[2]]
        needed = sorted({path.resolve() for path in (*programs, HOME / "tools", scratch)})
        mounts = [
            *_mounts(scratch, needed),
            ["--mkdir", "--bind", home / "runtime", variables["XDG_RUNTIME_DIR"]],
        ]
        for arguments in mounts:
            subprocess.run([*enter, "mount", *arguments], check=True)
        as_user = [
            *enter,
            "setpriv",
            f"--reuid={ROOTLESS_UID}",
            f"--regid={ROOTLESS_UID}",
            "--clear-groups",
        ]
        podman = [
            *as_user,
            "env",
            *(f"{name}={value}" for name, value in variables.items()),
            "podman",
        ]
        try:
            subprocess.run([*podman, "info"], check=True, stdout=subprocess.DEVNULL)
            yield variables, as_user
        finally:
            # This ends the process that holds Podman's user namespace.
            subprocess.run([*podman, "system", "migrate"], check=True)
