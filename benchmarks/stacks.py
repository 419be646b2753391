"""The projects that are measured, and the two hand-written Dockerfiles that rocmimg runs beside."""

import datetime
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from rocmimg.build.job import Job
from rocmimg.build.options import Options
from rocmimg.recipe.load import load_target
from tests.standin.images import tag
from tests.support.packages import write_files
from tests.support.stacks import GYM, ROUTER, extending, skyrl_from_its_sdist

ONLINE = "--mount=type=secret,id=ca"
TRUST = "export SSL_CERT_FILE=/run/secrets/ca PIP_CERT=/run/secrets/ca;"
FLASH_ENV = (
    "FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE BUILD_TARGET=rocm FLASH_ATTENTION_FORCE_BUILD=TRUE"
)


@dataclass
class Stack:
    name: str
    standin: str
    #: A recipe whose source is a plain folder.
    recipe: Path
    #: The file to edit in each of the three working copies.
    edited: dict[str, Path]
    #: The folder of each baseline, whose Dockerfile takes BASE as an argument.
    contexts: dict[str, Path]
    cutoff: str


def prepare(name, folder):
    """Unpack the real sdist three times. The baselines get a pruned manifest for free."""
    standin = {"trl": "wheels", "skyrl": "vllm"}[name]
    folder.mkdir(parents=True)
    changes = {"source": {"pypi": "trl==1.9.0"}}
    released = extending(folder, name, **changes) if name == "trl" else skyrl_from_its_sdist(folder)
    plan = Job(load_target(str(released)), "gfx942", Options(base=tag(standin))).plan
    for copy in ("ours", "A", "B"):
        shutil.copytree(plan.source.root, folder / copy / "project")
    recipe = extending(
        folder,
        name,
        source={"path": "ours/project"},
        reset=["apt", "shell", "rehearsal"],
        add=[ROUTER, GYM] * (name == "skyrl"),
    )

    cutoff = f"{plan.recipe.exclude_newer + datetime.timedelta(days=1)}T00:00:00Z"
    roots = sorted({root.label for root in plan.needs.roots if root.name not in plan.protected})
    in_base = [dist for dist in plan.protected if dist in plan.inventory.distributions]
    editables = " ".join(f"-e ./{package.subdirectory}" for package in plan.needs.local.values())
    extras = ",".join(plan.recipe.extras)
    flash = "flash-attn" not in in_base
    common = {
        f"project/{path}": pruned.text.replace(GYM, "skyrl-gym")
        for path, pruned in plan.needs.pruned.items()
    }
    start = "ARG BASE\nFROM ${BASE}\nWORKDIR /workspace\n"

    pip = "pip install --no-cache-dir --break-system-packages"
    pip += f" --uploaded-prior-to={cutoff} -c /pins.txt"
    today = start + "COPY pins.txt /\nCOPY project .\n"
    with_extras = editables.replace("-e ./.", f"-e .[{extras}]", 1)
    added = shlex.join(line for line in plan.recipe.add if line != GYM)
    today += f"RUN {ONLINE} {TRUST} {pip} {with_extras} {added}\n"
    today += (
        f"RUN {ONLINE} {TRUST} {FLASH_ENV} {pip} --no-build-isolation flash-attn==2.8.3\n" * flash
    )
    pins = "".join(f"{dist}=={plan.versions[dist]}\n" for dist in in_base)
    write_files(folder / "A", common | {"Dockerfile": today, "pins.txt": pins})

    mounts = f"{ONLINE} --mount=type=cache,id=rocmimg-bench,target=/cache"
    mounts += " --mount=type=bind,source=tools,target=/tools"
    uv = "/tools/uv pip install --no-config --cache-dir /cache --link-mode copy"
    uv += f" --python {plan.inventory.python} --break-system-packages --exclude-newer {cutoff}"
    uv += " --compile-bytecode --excludes /tools/excluded.txt"
    best = start + f"RUN {mounts} {TRUST} {uv} -r /tools/wanted.txt\n"
    best += (
        f"RUN {mounts} {TRUST} {FLASH_ENV} {uv} --no-build-isolation flash-attn==2.8.3\n" * flash
    )
    best += f"COPY project .\nRUN {mounts} {uv} --no-deps --no-build-isolation {editables}\n"
    lists = {
        "tools/wanted.txt": "\n".join(roots),
        "tools/excluded.txt": "\n".join([*in_base, "triton"]),
    }
    write_files(folder / "B", common | lists | {"Dockerfile": best})
    shutil.copy(find_uv_bin(), folder / "B/tools")

    edited = {copy: folder / copy / "project" / name / "__init__.py" for copy in ("ours", "A", "B")}
    return Stack(name, standin, recipe, edited, {copy: folder / copy for copy in "AB"}, cutoff)
