"""Every built-in recipe, against upstream's own manifest, a model of its real base and the real index."""

import datetime
import functools
import shutil
from dataclasses import replace

import pytest
import tomlkit
from packaging.version import Version

from rocmimg.image.base import Base
from rocmimg.image.model import Image
from rocmimg.plan.uv import Uv
from rocmimg.policy import load_policy
from rocmimg.recipe.load import load_target
from rocmimg.render.dockerfile import render
from rocmimg.system.index_settings import HostSettings
from rocmimg.system.resources import builtin_recipes
from tests.support.packages import write_files
from tests.support.planning import finding, locked, plan_on
from tests.support.repositories import commit
from tests.support.stacks import ROUTER, extending, inventory_from_lists, patch_adding, placeholder

PAIRS = [(name, arch) for name in builtin_recipes() for arch in load_target(name).archs]
# The one whole freeze is of a later vLLM image. It supplies the ordinary packages, less its own ROCm.
FREEZE = "vllm-dev-nightly-rocm10.1-gfx1250"
NO_SDK = dict.fromkeys(
    [
        "rocm",
        "rocm-bootstrap",
        *(f"rocm-sdk-{part}" for part in ("core", "devel", "device-gfx1250", "libraries")),
    ]
)
SGLANG_720 = {"sglang": "0.5.12.post1"}
MODELS = {
    "rocm/pytorch": (["rocm-pytorch-7.2.4-torch2.10.0"], "3.12.3", "2.39", {}),
    "rocm/dev-ubuntu": (
        [],
        "3.12.3",
        "2.39",
        {"torch": "2.13.0+rocm7.2", "torchvision": "0.28.0+rocm7.2", "triton-rocm": "3.7.1"},
    ),
    "vllm/vllm-openai-rocm:v0.23": (
        [FREEZE, "vllm-openai-rocm-v0.23.0"],
        "3.12.13",
        "2.35",
        NO_SDK | {"tokenizers": "0.22.2"},
    ),
    "vllm/vllm-openai-rocm:v0.32": (
        [FREEZE, "vllm-openai-rocm-v0.32.0"],
        "3.12.15",
        "2.35",
        NO_SDK,
    ),
    "lmsysorg/sglang:v0.5.12": (["sglang-v0.5.11-rocm720-mi30x"], "3.10.12", "2.35", SGLANG_720),
    "rocm700": (
        ["sglang-v0.5.7-rocm700"],
        "3.10.12",
        "2.35",
        {"sglang-router": "0.3.2", "torchvision": "0.24.0"},
    ),
}
COMPONENT_VERSIONS = {"transformer-engine": "2.8.0", "megatron-core": "0.16.0", "sglang": "0.5.16"}


@functools.cache
def model(key, facts):
    files, python, glibc, more = MODELS[key]
    return inventory_from_lists([facts / f"{name}.txt" for name in files], python, glibc, more)


def substituted(stack, arch, manifests, folder):
    """docs/stacks.md lists these substitutions."""
    recipe, source = load_target(stack).for_arch(arch), folder / "source"
    shutil.copytree(manifests / stack.removesuffix("-dev"), source, copy_function=shutil.copyfile)
    for path in [source, *source.rglob("*")]:
        path.chmod(0o755)
    changes = {"source": {"path": "source"}, "components": []}
    for component in recipe.components:
        files = placeholder(
            component.name, COMPONENT_VERSIONS.get(component.name, "0.1"), ["torch"]
        )
        rev = commit(folder / component.name, files)
        changes["components"].append({"name": component.name, "git": component.name, "rev": rev})
    for number, patch in enumerate(recipe.patches):
        write_files(source, {patch.in_source: patch_adding(f"patched-{number}", "yes\n")})
    if stack == "skyrl":  # this manifest is a month newer than the recipe's commit
        changes |= {"add": [ROUTER], "exclude-newer": datetime.date(2026, 8, 22)}
    if stack == "astraflow":  # and so is this one, whose networkx needs Python 3.11
        changes |= {"add": ["networkx==3.3"], "exclude-newer": datetime.date(2026, 7, 14)}
    if stack == "verl":  # its requirements are in a setup.py that only the sdist has
        changes["source"] = {"pypi": "verl==0.9.0"}
    return load_target(str(extending(folder, stack, **changes))).for_arch(arch)


@pytest.fixture
def planned(manifests, tmp_path):
    def make(stack, arch):
        recipe = substituted(stack, arch, manifests, tmp_path)
        key = next(key for key in MODELS if key in recipe.base)
        return plan_on(model(key, manifests.parent / "facts" / "bases"), recipe, arch)

    return make


@pytest.mark.parametrize(("stack", "arch"), PAIRS)
def test_plans_without_cuda_and_renders(planned, tmp_path, stack, arch):
    plan, policy = planned(stack, arch), load_policy()
    assert not [name for name in locked(plan) if name in policy.cuda_only or policy.base_only(name)]
    assert not set(locked(plan)) & set(plan.protected)
    for name, version in plan.inventory.versions.items():
        if plan.versions.get(name) != version:
            row = finding(plan, "changed", name)
            assert any(words in row.reason for words in ("needs", "asks for", "replaces")), row
    WHAT_MUST_HOLD.get(stack, lambda _: None)(plan)

    (tmp_path / "fingerprints").touch()
    plan = replace(plan, inventory=replace(plan.inventory, fingerprints=tmp_path / "fingerprints"))
    image = Image("0" * 64, [], [], {}, {"NVTE_FUSED_ATTN": "1"}, "")
    files = render(
        plan, Base(plan.recipe.base, image, None), Uv(HostSettings(), plan.inventory), {"a": "b"}
    )
    assert f'PYTORCH_ROCM_ARCH="{arch}"' in files["Dockerfile"].decode()
    assert (b"rocmimg-unset.pth" in files["steps/seal/step.json"]) == (stack in ("miles", "vime"))


def skyrl(plan):
    assert (
        finding(plan, "dropped", "vllm").reason
        == "the base provides 0.23.0+rocm723, but the project asks for ==0.26.0"
    )
    assert list(plan.needs.local) == ["skyrl", "skyrl-gym"]
    assert {"uv", "zstandard", "pybase64"} <= set(plan.versions)
    assert Version(plan.versions["tinker"]) > Version("0.16.1")
    # Only the test replaces the router; the project's own source for it is the fork's wheel.
    assert "vllm-router" not in str(tomlkit.parse(builtin_recipes()["skyrl"].read_text()))


def astraflow(plan):
    assert (plan.versions["numpy"], plan.versions["networkx"], plan.versions["transformers"]) == (
        "2.2.6",
        "3.3",
        "5.8.1",
    )
    assert {"megatron-core", "mbridge", "torchdata", "torch-memory-saver"} <= set(locked(plan))
    assert "flash-attn" in plan.protected


def trl(plan):
    assert "liger-kernel" in locked(plan)
    assert "flash-attn" in plan.protected


def megatron(plan):
    assert plan.versions["numpy"].startswith("1.")
    assert {"transformer-engine", "megatron-core"} <= set(plan.protected)
    (component,) = [entry for entry in plan.components if entry.name == "megatron-core"]
    assert "patched-0" in component.package.tree.files


WHAT_MUST_HOLD = {
    "skyrl": skyrl,
    "astraflow": astraflow,
    "trl": trl,
    "trl-dev": trl,
    "miles": megatron,
    "vime": megatron,
}
