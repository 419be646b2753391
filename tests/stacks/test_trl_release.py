"""TRL's release from the index, built in the ways for which `make test` uses a tiny project."""

import json

import pytest

from rocmimg.probe.shared.catalogue import CHECKS, Phase
from tests.standin import images
from tests.standin.images import tag
from tests.support.containers import (
    TRL_FLAGS,
    derive,
    execute,
    hash_of_torch_and_triton,
    new_tag,
    python,
    rocmimg,
    shell,
    unpassed,
    verify,
)
from tests.support.manual import files_of, follow
from tests.support.packages import write_files


@pytest.fixture(scope="module", autouse=True)
def base():
    images.ensure("wheels")


def test_pip_with_constraints_overwrites_triton_and_our_checks_see_it():
    pins = {"pins": "torch==2.13.0+rocm7.2\ntorchvision==0.28.0+rocm7.2\ntriton-rocm==3.7.1\n"}
    install = "pip install --no-compile --no-cache-dir -c /ctx/pins liger-kernel"
    image = derive(tag("wheels"), f"RUN {install} && pip check", files=pins)
    assert hash_of_torch_and_triton(image) != hash_of_torch_and_triton(tag("wheels"))
    status, detail = verify(image, "ownership")
    assert status == "failed"
    assert "triton-rocm 3.7.1 both own" in detail
    status, detail = verify(image, "protected-files", "--base", tag("wheels"))
    assert status == "failed"
    assert "written by triton " in detail


def test_rendered_context_builds_with_plain_docker(tmp_path):
    command = rocmimg("render", "trl", *TRL_FLAGS, "-o", tmp_path / "context", "--json").json[
        "command"
    ]
    assert command[:3] == ["docker", "build", "-t"]
    execute(*command[:3], image := new_tag(), *command[4:])
    report = json.loads(shell(image, "cat /opt/rocmimg/reports/image-checks.json"))
    assert unpassed(report["checks"]) == {"kernel-data": "not-checked"}
    expected = [check.id for check in CHECKS if check.phase is Phase.IMAGE]
    expected += ["gpu-imports", "hip-runtime"]  # what can be said of a GPU without one
    assert sorted(row["id"] for row in report["checks"]) == sorted(expected)


def test_same_recipe_builds_with_podman():
    images.copy_to_podman("wheels")
    built = rocmimg(
        "build", "trl", *TRL_FLAGS, "--engine=podman", "-t", image := new_tag(), "--json"
    ).json["images"][0]
    assert unpassed(built["checks"]) == {"kernel-data": "not-checked"}
    assert (
        python(image, "import liger_kernel, trl; print(trl.__version__)", engine="podman")
        == "1.9.0"
    )


def test_guide_to_own_packages_is_true(tmp_path):
    page = "docs/own-packages.md"
    flags = [flag for flag in TRL_FLAGS if not flag.startswith("--arch")]
    follow(page, write_files(tmp_path, files_of(page)), *flags)
