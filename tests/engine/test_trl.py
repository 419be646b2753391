"""The main job, on real TRL."""

import json
from pathlib import Path

from tests.standin.images import tag
from tests.support.containers import (
    TRL_FLAGS,
    derive,
    execute,
    new_tag,
    python,
    rocmimg,
    shell,
    verify,
)

# Deliberately not our own fingerprints.
HASH_TORCH_AND_TRITON = (
    "cd /opt/venv/lib/python3.12/site-packages; "
    "find -L torch triton -type f ! -name '*.pyc' -print0 | sort -z | xargs -0 sha256sum | sha256sum"
)
IMPORTS = "from trl import GRPOTrainer; import liger_kernel; from flash_attn import flash_attn_varlen_func"


def unpassed(checks):
    return {check["id"]: check["status"] for check in checks if check["status"] != "passed"}


def test_every_check_passes_and_the_report_names_the_stand_in(trl):
    assert unpassed(trl["checks"]) == {"flash-attn-limits": "warning"}
    assert len(trl["checks"]) == 17
    assert "stand-in" in trl["notice"]


def test_torch_and_triton_are_the_bases_and_no_cuda_wheel_came(trl):
    assert shell(trl["image"], HASH_TORCH_AND_TRITON) == shell(tag("wheels"), HASH_TORCH_AND_TRITON)
    installed = {
        entry["name"].lower() for entry in json.loads(shell(trl["image"], "pip list --format=json"))
    }
    assert {"trl", "triton-rocm"} <= installed
    assert not [name for name in installed if name.startswith(("nvidia", "cuda"))]
    assert shell(trl["image"], "pip check") == "No broken requirements found."


def test_imports_work_and_one_grpo_step_runs_offline(trl):
    script = (Path(__file__).parent / "grpo_step.py").read_text()
    assert (
        python(trl["image"], f"{IMPORTS}\n{script}").splitlines()[-1]
        == "steps=1 weights_moved=True"
    )


def test_pip_with_constraints_overwrites_triton_and_our_checks_see_it():
    pins = "printf 'torch==2.13.0+rocm7.2\\ntorchvision==0.28.0+rocm7.2\\ntriton-rocm==3.7.1\\n' > /tmp/pins"
    image = derive(
        tag("wheels"),
        f"RUN {pins} && pip install --no-compile --no-cache-dir -c /tmp/pins liger-kernel && pip check",
    )
    assert shell(image, HASH_TORCH_AND_TRITON) != shell(tag("wheels"), HASH_TORCH_AND_TRITON)
    status, detail = verify(image, "ownership")
    assert (status, "triton-rocm 3.7.1 both own" in detail) == ("failed", True)
    status, detail = verify(image, "protected-files", "--base", tag("wheels"))
    assert (status, "written by triton " in detail) == ("failed", True)


def test_rendered_context_builds_with_plain_docker(trl, tmp_path):
    command = rocmimg("render", "trl", *TRL_FLAGS, "-o", tmp_path / "context", "--json").json[
        "command"
    ]
    assert command[:3] == ["docker", "build", "-t"]
    execute(*command[:3], image := new_tag(), *command[4:])
    report = json.loads(shell(image, "cat /opt/rocmimg/reports/image-checks.json"))
    assert (unpassed(report["checks"]), len(report["checks"])) == ({}, 10)


def test_same_recipe_builds_with_podman():
    built = rocmimg(
        "build", "trl", *TRL_FLAGS, "--engine=podman", "-t", image := new_tag(), "--json"
    ).json["images"][0]
    assert unpassed(built["checks"]) == {"flash-attn-limits": "warning"}
    assert (
        python(image, "import liger_kernel, trl; print(trl.__version__)", engine="podman")
        == "1.9.0"
    )
