"""The project's direct requirements import, and nothing that the base could import is broken."""

import re

import pytest

from tests.standin.tiny import SITE, TAG
from tests.support.binaries import elf
from tests.support.containers import derive, verify
from tests.support.packages import wheel


def base_with(*wheels):
    files = dict(wheels)
    unpack = [f"RUN python -m zipfile -e /ctx/{name} {SITE}" for name in files]
    return derive(TAG, *unpack, files=files)


@pytest.mark.parametrize(
    ("code", "recipe", "status"),
    [
        ("import undeclared", None, "failed"),
        ("import undeclared", {"imports": ["app"]}, "warning"),
        ("import os; os.abort()", None, "failed"),
        ("raise RuntimeError('No HIP GPUs are available')", None, "not-checked"),
    ],
)
def test_requirement_is_imported_unasked(app, index, code, recipe, status):
    index.wheel("scikit-rl", "1.0", files={"skrl/__init__.py": code})
    index.wheel("sound", "1.0")
    checks = app("scikit-rl", "sound", recipe=recipe).build(status=int(status == "failed")).checks
    assert checks["dependency-imports"]["status"] == status
    assert re.search("scikit-rl|skrl", checks["dependency-imports"]["detail"])
    assert "sound" not in checks["dependency-imports"]["detail"]


def test_raised_package_that_breaks_the_bases_is_named_with_the_way_out(app, index):
    base = base_with(
        wheel("vllm", "0.23.0+rocm", ["models"], {"vllm/__init__.py": "from models import Cache"}),
        wheel("models", "4.0", files={"models/__init__.py": "Cache = 1"}),
        wheel("other", "1.0"),
    )
    index.wheel("models", "5.0")
    index.wheel("other", "2.0")
    project = app("vllm", "models>=5", "other>=2", base=base, recipe={"imports": ["app"]})
    detail = project.build(status=1).checks["dependency-imports"]["detail"]
    assert "the base could import vllm, and the image cannot: ImportError" in detail
    assert 'changed models from 4.0 to 5.0; add = ["models==4.0"]' in detail


def test_protected_package_that_the_base_could_not_import_either_only_warns(app):
    broken = {"vllm/__init__.py": "raise OSError('some words that mean no GPU')"}
    project = app("vllm", base=base_with(wheel("vllm", "0.23.0+rocm", files=broken)))
    assert project.build().checks["dependency-imports"]["status"] == "warning"
    assert verify(project.tag, "dependency-imports")[0] == "warning"


@pytest.mark.parametrize(("requires", "status"), [(["torchaudio"], 1), ([], 0)])
def test_bases_cuda_build_fails_only_a_project_that_needs_it(app, requires, status):
    files = {
        "torchaudio/__init__.py": "raise RuntimeError('operator does not exist')",
        "torchaudio/_C.so": elf({".nv_fatbin": b"code"}),
    }
    base = base_with(wheel("torchaudio", "2.9.0", files=files))
    checks = app(*requires, base=base).build(status=status).checks
    assert checks["cuda-packages"]["status"] == "warning"
    if requires:
        assert "the base has a CUDA build of it" in checks["dependency-imports"]["detail"]


@pytest.mark.parametrize(
    ("files", "on_build"),
    [
        ({"helper.py": "raise ImportError('the wrong one')"}, None),
        (
            {},
            f"open('{SITE}/helper/__init__.py', 'w').write('raise ImportError(\"the wrong one\")')",
        ),
    ],
    ids=["hidden", "changed"],
)
def test_project_that_hides_or_changes_what_was_imported_is_caught(app, index, files, on_build):
    index.wheel("helper", "1.0")
    index.wheel("needed", "1.0", ["helper"], files={"needed/__init__.py": "import helper"})
    ran = app("needed", files=files, on_build=on_build).build(status=1)
    assert "the wrong one" in ran.checks["dependency-imports"]["detail"]
