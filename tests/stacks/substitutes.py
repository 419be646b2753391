"""Replaces what a built-in recipe needs and a stand-in cannot have. docs/stacks.md lists it."""

import functools
import os
import subprocess
from pathlib import Path

from tests.support.containers import derive
from tests.support.dockers import CURRENT_SUITE
from tests.support.packages import wheel, write_files
from tests.support.stacks import ROUTER, extending
from tests.support.system import unpacked_from_debian

HOLLOW = Path(__file__).with_name("hollow.py").read_text()
TRANSFORMER_ENGINE = f"""{HOLLOW}
__version__ = "2.8.0"
sys.meta_path.append(HollowFinder("transformer_engine.", "transformer_engine_torch"))
from . import common, pytorch
"""
#: The index's nearest releases, for components whose repository cannot be reached.
RELEASES = {
    ("miles", "sglang"): {
        "pypi": "sglang==0.5.16",
        "editable": False,
    },  # which the fork is based on
    ("miles", "megatron-bridge"): {"pypi": "megatron-bridge==0.3.1"},  # the last for Python 3.10
    ("slime", "sglang-router"): {"pypi": "sglang-router==0.3.2"},  # for a wheel on GitHub
    ("vime", "megatron-bridge"): {"pypi": "megatron-bridge==0.5.0"},
}


@functools.cache
def is_reachable(url):
    env = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    try:
        return (
            subprocess.run(
                ["git", "ls-remote", url, "HEAD"], capture_output=True, env=env, timeout=30
            ).returncode
            == 0
        )
    except subprocess.TimeoutExpired:
        return False


def substituted(recipe, folder, changes=()):
    """The target to build, the names of what was replaced, and the addresses out of reach."""
    stack = recipe.name
    components = {}
    changes = dict(changes)
    addresses = [recipe.source.git]
    for component in recipe.components:
        name = component.name
        if name == "transformer-engine":  # it compiles with the whole of ROCm
            file, data = wheel(
                name, "2.8.0", files={"transformer_engine/__init__.py": TRANSFORMER_ENGINE}
            )
            components[name] = {"path": str(write_files(folder, {file: data}) / file)}
        elif (stack, name) in RELEASES and not (component.git and is_reachable(component.git)):
            components[name] = RELEASES[stack, name]
        else:
            addresses.append(component.git)
    replaced = list(components)
    if components:
        changes["components"] = [{"name": name, **origin} for name, origin in components.items()]
    if stack == "skyrl":  # the project's own router is a download from GitHub
        changes["add"] = [ROUTER]
        replaced.append("vllm-router")
    target = extending(folder, stack, **changes) if changes else stack
    return target, replaced, [url for url in addresses if not is_reachable(url)]


def with_hip_headers(base):
    """Debian's HIP headers, and g++ as hipcc: enough to compile torch-memory-saver."""
    include = unpacked_from_debian(CURRENT_SUITE, "libamdhip64-dev") / "usr/include"
    files = {
        f"rocm/include/{path.relative_to(include)}": path.read_bytes()
        for path in include.glob("hip/**/*.h*")
    }
    links = (
        "mkdir -p bin lib; ln -s /usr/bin/g++ bin/hipcc; "
        "ln -s /usr/lib/*/libamdhip64.so.5 lib/libamdhip64.so"
    )
    settings = "ENV ROCM_PATH=/opt/rocm PATH=$PATH:/opt/rocm/bin"
    return derive(base, "COPY rocm /opt/rocm", f"RUN cd /opt/rocm; {links}", settings, files=files)
