"""Slimming beside the engine's own export and import, and what it does to a push and a pull."""

import json
import os
import time

from benchmarks.timing import quiet_registry
from tests.standin import rocm
from tests.support.containers import ROCMIMG, derive, docker, execute, new_tag

ARCH = "gfx942"


def _seconds(*command):
    os.sync()  # so that nobody pays for what the step before left unwritten
    start = time.perf_counter()
    execute(*command)
    return time.perf_counter() - start


def _push_and_pull(image, name, folder):
    """The image goes between the two, so its layers must be no other image's."""
    docker("tag", image, name)
    push = _seconds("docker", "push", name)
    docker("rmi", *json.loads(docker("inspect", "--format={{json .RepoTags}}", name)))
    pull = _seconds("docker", "pull", name)
    docker("rmi", name)
    size = sum(file.stat().st_size for file in folder.rglob("data"))
    return {"push": push, "pull": pull, "download": size}


def measure(folder):
    """One round. Returns seconds and bytes, by name."""
    results = {}
    base = derive(rocm.ensure(), f"ENV BENCH={os.urandom(6).hex()}")
    container = docker("create", base)
    copy = f"docker export {container} | docker import - {(flat := new_tag())}"
    results["export and import"] = _seconds("bash", "-o", "pipefail", "-c", copy)
    docker("rm", container)
    results["slim"] = _seconds(*ROCMIMG, "slim", base, f"--arch={ARCH}", "-t", slim := new_tag())
    for kind, image in (("full", flat), ("slim", slim)):
        store = folder / f"registry-{os.urandom(3).hex()}"
        with quiet_registry(store) as registry:
            for what, value in _push_and_pull(image, f"{registry}/{kind}", store).items():
                results[f"{kind} {what}"] = value
    docker("rmi", base)
    return results
