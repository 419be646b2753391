"""A real HIP extension as a component, beside two Dockerfiles; and a job's second start."""

import os
import re
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import tomlkit
from uv import find_uv_bin

from benchmarks.stacks import ONLINE, TRUST
from benchmarks.timing import ROCMIMG, build_by_hand, is_private_engine, quiet_registry, row, timed
from rocmimg.build.job import Job
from rocmimg.build.options import Options
from rocmimg.recipe.load import load_target
from rocmimg.sources.fetcher import unpack
from tests.standin import images, rocm
from tests.support import containers
from tests.support.containers import derive, docker, new_tag, only, shell
from tests.support.packages import write_files
from tests.support.system import say

NAME = "causal-conv1d"
VERSION = "1.6.1"
SMALL_FILE = "csrc/causal_conv1d_update.cu"
START = """ARG BASE
FROM ${BASE}
ENV PYTORCH_ROCM_ARCH=gfx942 HIP_ARCHITECTURES=gfx942 CAUSAL_CONV1D_FORCE_BUILD=TRUE
"""
PLAIN = f"""{START}
COPY extension /extension
RUN {ONLINE} {TRUST} python -m pip install --no-cache-dir --no-build-isolation /extension
COPY project /workspace
"""
WRAPPER = '#!/bin/sh\nexec ccache /opt/rocm/llvm/bin/clang++ "$@"\n'
BEST = f"""{START}
RUN apt-get update && apt-get install -y --no-install-recommends ccache
COPY uv clang++ /tools/
RUN chmod +x /tools/* && ln -s /usr/bin/ccache /tools/c++
RUN {ONLINE} {TRUST} /tools/uv pip install --python python ninja packaging setuptools
RUN --mount=type=cache,id=rocmimg-bench-ccache,target=/ccache \\
    --mount=type=bind,source=extension,target=/extension,rw \\
    CCACHE_DIR=/ccache CCACHE_NAMESPACE={{nonce}} HIP_CLANG_PATH=/tools PATH=/tools:$PATH \\
    uv pip install --python python --no-deps --no-build-isolation --no-cache /extension
COPY project /workspace
"""
HELPER = """
[build-system]
requires = ["flit-core"]
build-backend = "flit_core.buildapi"
[project]
name = "helper"
version = "1"
description = ""
"""


def _prepare(folder, nonce):
    """Unpack the real release three times, and return our recipe."""
    folder.mkdir(parents=True)
    rocm.download_release(NAME, VERSION, "3.12", folder / "release.tar.gz")
    source = unpack(folder / "release.tar.gz", write_files(folder / "release", {}))
    for who in ("ours", "A", "B"):
        shutil.copytree(source, folder / who / "extension")
        write_files(folder / who, {"project/train.py": "", "project/requirements.txt": ""})
    write_files(folder / "ours", {"helper/pyproject.toml": HELPER, "helper/helper.py": ""})
    write_files(folder / "A", {"Dockerfile": PLAIN})
    write_files(folder / "B", {"Dockerfile": BEST.replace("{nonce}", nonce), "clang++": WRAPPER})
    shutil.copy(find_uv_bin(), folder / "B")
    extension = {"name": NAME, "path": "../extension", "build-requires": ["ninja"], "needs": []}
    extension |= {"version": VERSION, "requires": ["torch", "ninja", "packaging"]}
    return {
        "name": "bench",
        "imports": ["causal_conv1d"],
        # A real torch loads its libc10_hip.so itself, and the stand-in's does not.
        "env": {"LD_LIBRARY_PATH": "{site-packages}/torch/lib"},
        "components": [{"name": "helper", "path": "../helper"}, extension],
    }


def measure(folder):
    """One round, since the first compile alone takes minutes for each builder."""
    nonce = os.urandom(6).hex()
    base = derive(rocm.ensure(), f"ENV BENCH={nonce}")
    recipe = _prepare(folder, nonce)
    made = {who: new_tag() for who in ("ours", "A", "B")}

    def ours(*flags, machine="first"):
        """The seconds, and how many files a compiler was given."""
        write_files(folder / "ours/project", {"rocmimg.toml": tomlkit.dumps(recipe)})
        command = [ROCMIMG, "build", folder / "ours/project", "--arch=gfx942", f"--base={base}"]
        env = os.environ | {"ROCMIMG_CACHE_DIR": str(folder / machine)}
        seconds, ran = timed(
            *command, "--network=host", "--json", "-t", made["ours"], *flags, env=env
        )
        say(f"{seconds:.1f} s:\n{ran.err}")
        log = Path(ran.json["images"][0]["log"]).read_text()
        counts = re.findall(r"Compiler cache: (\d+) reused, (\d+) compiled", log)
        return seconds, sum(int(reused) + int(compiled) for reused, compiled in counts)

    def edit(who):
        with (folder / who / "extension" / SMALL_FILE).open("a") as file:
            file.write(f"\nint edit_{os.urandom(4).hex()} = 1;\n")

    with ThreadPoolExecutor() as pool:  # these fill the caches, and are not timed
        first = pool.submit(ours)
        build_by_hand(folder / "B", base, made["B"])
        assert first.result()[1] > 1
    for who in made:
        edit(who)
    checked, _ = ours()
    best = build_by_hand(folder / "B", base, made["B"])
    plain = build_by_hand(folder / "A", base, made["A"])
    row("a kernel file is edited", checked, "pip Dockerfile", plain, plain / 5)
    ours(*only())
    edit("ours")
    unchecked, _ = ours(*only())
    row("the same, with no check", unchecked, "uv and ccache", best, 1.25 * best + 2)

    changes = {
        "the project": lambda: write_files(folder / "ours/project", {"train.py": "# edited"}),
        "a dependency": lambda: recipe.update(add=["six"]),
        "`apt-runtime`": lambda: recipe.update({"apt-runtime": ["hello"]}),
        "another component": lambda: write_files(folder / "ours/helper", {"helper.py": "A = 1"}),
    }
    for what, change in changes.items():
        change()
        row(f"compiles when {what} changes", ours(*only())[1], "at first", first.result()[1], 0, "")
    del recipe["add"], recipe["apt-runtime"]

    with quiet_registry(folder / "registry") as registry:
        _share(folder / "ours/project", base, folder / "first", store := f"{registry}/wheels")
        docker("rmi", *made.values())
        if is_private_engine():
            docker("builder", "prune", "--all", "--force")
        seconds, compiles = ours(f"--wheels={store}", machine="second")
    row("a new machine, with the store", seconds, "pip Dockerfile", plain, plain / 4)
    row("its compiles", compiles, "at first", first.result()[1], 0, "")
    shell(made["ours"], "python -c 'import causal_conv1d'")
    docker("rmi", made["ours"], base)


def _share(project, base, cache, store):
    """Put the wheels into the store as `--push` does, without the gigabytes of the image."""
    with mock.patch.dict(os.environ, ROCMIMG_CACHE_DIR=str(cache)):
        wheels = Job(load_target(str(project)), "gfx942", Options(base=base, wheels=store)).wheels()
        wheels.gather(runner=None, render=None)  # this machine has them all
        wheels.share()


def second_start(folder, rounds):
    """Twelve Triton kernels, compiled for a named arch since there is no GPU."""
    job = Path(containers.__file__).with_name("triton_job.py")
    samples = {"compiled 12 of 12": [], "compiled 0 of 12": []}
    for number in range(rounds):
        flags = ["--gpus=none", "--network=none", f"--cache={folder}/{number}", f"-v{job}:/job.py"]
        for expected, times in samples.items():
            command = [ROCMIMG, "run", images.tag("wheels"), *flags, "--", "python", "/job.py", 12]
            seconds, ran = timed(*command, input="")
            assert ran.out.strip() == expected, ran.out
            times.append(seconds)
    first, second = map(statistics.median, samples.values())
    row("second start, which compiles no kernel", second, "the first", first)
