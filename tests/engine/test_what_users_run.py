"""The checks see the image as its user does: with its PATH, variables and last instructions."""

from pathlib import Path

import pytest

from tests.standin.tiny import SITE, TAG
from tests.support.containers import SKIP_OPTIONAL_CHECKS, derive, docker, rocmimg, verify
from tests.support.packages import write_files

VENDORED = {"kernels/triton/__init__.py": ""}
WITHOUT_SITE = r'#!/bin/sh\nexec python3 -S "$@"'
LATE_BLOCK = "{% block metadata %}{{ super() }}\nINSTRUCTION\n{% endblock %}"


def test_pythonpath_that_hides_triton_fails_the_build(app):
    project = app(recipe={"pythonpath": ["{workdir}/kernels"]}, files=VENDORED)
    said = project.build(status=1).err
    assert "takes triton from /workspace/" in said


@pytest.mark.parametrize(
    ("instruction", "words"),
    [
        (f"RUN rm {SITE}/torch/hub.py", "protected-files: torch"),
        ("ENV PYTHONWARNINGS=error", "torch-hip: "),
    ],
)
def test_last_block_is_checked_too(app, instruction, words):
    base = derive(
        TAG, f"RUN echo 'import warnings; warnings.warn(\"old\")' >> {SITE}/torch/version.py"
    )
    files = {"late.j2": LATE_BLOCK.replace("INSTRUCTION", instruction)}
    project = app(base=base, recipe={"template": "late.j2"}, files=files)
    assert words in project.build(*SKIP_OPTIONAL_CHECKS, every_check=True, status=1).err


def test_home_folder_cannot_hide_triton(app, tmp_path):
    project = app()
    project.build()
    home = write_files(tmp_path / "home", {".local/lib/python3.11/site-packages/triton.py": ""})
    command = ["python", "-c", "import triton; print(triton.__file__)"]
    mounted = ["run", "--rm", "--pull=never", "--network=none", f"--volume={home}:/root:ro"]
    assert "/root/.local" in docker(*mounted, TAG, *command)
    assert SITE in docker(*mounted, project.tag, *command)


@pytest.mark.parametrize(
    ("check", "damage", "status", "words"),
    [
        (
            "interpreters",
            ["WORKDIR /usr/local/bin", f"RUN echo '{WITHOUT_SITE}' > python; chmod +x python"],
            "failed",
            "/usr/local/bin/python takes torch from nowhere",
        ),
        ("variables", ["ENV HSA_OVERRIDE_GFX_VERSION="], "failed", "ROCm finds no GPU"),
        (
            "variables",
            ["ENV PATH=/root/.local/bin:$PATH", "USER 1000"],
            "warning",
            "PATH has /root/.local/bin",
        ),
        (
            "first-use",
            [
                f"RUN cd {SITE}; mkdir -p aiter/jit aiter-1.dist-info; "
                "printf 'Name: aiter\\nVersion: 1\\n' > aiter-1.dist-info/METADATA",
                "USER 1000",
            ],
            "warning",
            f"cannot write {SITE}/aiter/jit",
        ),
    ],
)
def test_verify_names_the_fault(check, damage, status, words):
    found, detail = verify(derive(TAG, *damage), check)
    assert found == status
    assert words in detail


def test_base_whose_rocblas_lacks_the_arch_fails_and_is_refused(app):
    folder = "/opt/rocm/lib/rocblas/library"
    base = derive(TAG, f"RUN mkdir -p {folder}; touch {folder}/TensileLibrary_lazy_gfx950.dat")
    assert verify(base, "kernel-data")[0] == "failed"
    ran = rocmimg("plan", app().folder, "--arch=gfx942", f"--base={base}", status=3)
    assert "its rocBLAS has kernel files for gfx950" in ran.err


def test_report_and_log_of_a_failed_build_hold_the_traceback(app):
    files = {"app/__init__.py": "def load():\n    raise OSError('no model')\nload()\n"}
    project = app(recipe={"imports": ["app"]}, files=files)
    ran = project.build(status=1)
    traceback = ran.checks["imports"]["traceback"]
    assert traceback.count('app/__init__.py", line 2, in load') == 1
    assert traceback.endswith("OSError: no model")
    assert "line 2, in load" in Path(ran.json["images"][0]["log"]).read_text()


@pytest.mark.parametrize(
    ("code", "recipe", "status"),
    [
        ("import absent", None, "failed"),
        ("import absent", {"imports": ["torch"]}, "warning"),
        ("raise RuntimeError('No HIP GPUs are available')", None, "not-checked"),
    ],
)
def test_projects_own_package_is_imported_unasked(app, code, recipe, status):
    project = app(recipe=recipe, files={"app/__init__.py": code})
    checks = project.build(status=int(status == "failed")).checks
    assert checks["project-imports"]["status"] == status


@pytest.mark.parametrize(("replaces", "status"), [([], "failed"), (["rocm-runtime"], "passed")])
def test_step_that_swaps_the_runtime_must_say_so(app, replaces, status):
    library = "/opt/rocm/lib/libhsa-runtime64.so.1"
    make = f"RUN mkdir -p /opt/rocm/lib; echo old > {library}.18; ln -s {library}.18 {library}"
    swap = f"echo new > {library}.19; ln -sf {library}.19 {library}"
    project = app(base=derive(TAG, make), recipe={"shell": [{"run": swap, "replaces": replaces}]})
    check = project.build(status=int(status == "failed")).checks["protected-files"]
    assert check["status"] == status
    assert "rocm-runtime" in check["detail"]
