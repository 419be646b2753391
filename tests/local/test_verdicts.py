"""What a failed import means, for each row of the table in docs/checks.md."""

import json
import sys
import zipfile
from io import BytesIO

import pytest

from rocmimg.policy import load_policy
from rocmimg.probe.checks import base, imports, rehearsal, suspects
from rocmimg.probe.checks.attempts import Importer
from rocmimg.probe.checks.process import run_program
from rocmimg.probe.checks.verdicts import BASE_IMPORTS
from rocmimg.probe.shared.check_model import Expected
from tests.support.packages import wheel

OWN_WORDS = "raise OSError('no agent answers')"
NO_GPU = "raise RuntimeError('No HIP GPUs are available')"
#: As aiter 0.1.16 does when Triton has no driver.
OTHER_WAY = "try: raise RuntimeError('0 active drivers')\nexcept Exception: import absent_jax"
HANDLED = "try: import absent_first\nexcept ImportError: {}"


@pytest.fixture
def judged(tmp_path, monkeypatch):
    """Tries a base with the protected package `kernels`, and then an image with `trainer` too."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def install(name, code):
        suspects._owners.cache_clear()
        _, data = wheel(name, "1.0", files={f"{name}/__init__.py": code})
        zipfile.ZipFile(BytesIO(data)).extractall(tmp_path)

    def run(in_base, trainer="import kernels", name="trainer", *, later=None, **options):
        expected = Expected(load_policy().probe_rules, protected=["kernels"], reports=str(tmp_path))
        install("kernels", in_base)
        assert base.note_what_imports(expected, tmp_path) == []
        install("kernels", later or in_base)
        install("trainer", trainer)
        expected.has_gpu = options.pop("has_gpu", False)
        if command := options.pop("command", None):
            return rehearsal._judge(run_program(["bash", "-c", command], 60), expected)
        names = name.split()
        failures = Importer(expected).alone(names).failures
        return imports.judge_imports(names, failures, expected, **options)

    return run


@pytest.mark.parametrize("name", ["kernels", "trainer"])
@pytest.mark.parametrize(
    ("in_base", "status"),
    [
        (OWN_WORDS, "not-checked"),
        ("import os; os.abort()", "not-checked"),
        ("import os; raise OSError(f'process {os.getpid() + 1000} has no agent')", "not-checked"),
        (OTHER_WAY, "not-checked"),
        ("from kernels import only_with_a_gpu", "not-checked"),
        ("import absent", "failed"),
        ("from json import absent", "failed"),
        ("import ctypes; ctypes.CDLL('libabsent.so')", "failed"),
        ("raise ImportError('_C.so: undefined symbol: hipNew')", "failed"),
    ],
)
def test_failure_of_the_base_needs_evidence(judged, name, in_base, status):
    result = judged(in_base, name=name)
    assert result.status == status
    assert "in the base" in result.detail
    assert list(result.for_gpu) == [name] * (status == "not-checked")


def test_failure_of_the_base_only_warns_if_nothing_needs_it(judged):
    assert judged("import absent", are_needed=False).status == "warning"


@pytest.mark.parametrize("in_base", [OWN_WORDS, NO_GPU])
def test_nothing_is_excused_beside_a_gpu(judged, in_base):
    assert judged(in_base, has_gpu=True).status == "failed"


def test_what_worked_in_the_base_must_work(judged):
    result = judged("", name="kernels", later=OWN_WORDS, are_needed=False)
    assert (result.status, "the base could import it" in result.detail) == ("failed", True)


@pytest.mark.parametrize(
    ("trainer", "later"),
    [
        (OWN_WORDS, None),  # the same words, from another package
        ("import kernels", "raise OSError('something new')"),
        ("try: import kernels\nexcept OSError: raise ValueError('its own')", None),
    ],
)
def test_failure_of_the_base_excuses_no_other(judged, trainer, later):
    assert judged(OWN_WORDS, trainer, later=later).status == "failed"


@pytest.mark.parametrize(
    ("trainer", "status", "named", "unnamed"),
    [
        (NO_GPU, "not-checked", "No HIP GPUs", "gpu-imports"),
        (
            "raise OSError('/dev/kfd is absent\\nand more')",
            "not-checked",
            "/dev/kfd",
            "gpu-imports",
        ),
        (HANDLED.format(NO_GPU), "not-checked", "No HIP GPUs", "absent_first"),
        (HANDLED.format("import absent_too"), "failed", "absent_too", "absent_first"),
        (OTHER_WAY, "failed", "absent_jax", "drivers"),
        (
            "try: import absent\nexcept ImportError as e: raise RuntimeError('lazy') from e",
            "failed",
            "No module named 'absent' (raised in trainer 1.0)",
            "lazy",
        ),
        ("print('KeyError: logged'); raise SystemExit('no config')", "failed", "no config", "Key"),
        ("print('OSError: /dev/kfd'); import os; os.abort()", "failed", "SIGABRT", "kfd"),
    ],
)
def test_true_cause_is_named(judged, trainer, status, named, unnamed):
    result = judged("", trainer)
    assert (result.status, named in result.detail, unnamed in result.detail) == (
        status,
        True,
        False,
    )


def test_whole_chain_is_in_the_report(judged):
    deep = "def f(n): return g(n - 1) if n else 1 / 0\ndef g(n): return f(n)\n"
    result = judged("", deep + HANDLED.format("f(40)"))
    assert "absent_first" in result.traceback
    assert result.traceback.endswith("ZeroDivisionError: division by zero")


@pytest.mark.parametrize(
    ("in_base", "then", "status", "for_gpu"),
    [
        (OWN_WORDS, "", "not-checked", ["kernels"]),
        (OWN_WORDS, "|| { echo no config; exit 1; }", "failed", []),
        ("import absent", "", "failed", []),
        ("import os; os.abort()", "", "failed", []),
    ],
)
def test_rehearsal_is_judged_alike(judged, in_base, then, status, for_gpu):
    result = judged(in_base, command=f"{sys.executable} -c 'import trainer' {then}")
    assert (result.status, list(result.for_gpu)) == (status, for_gpu)


def test_record_of_release_0_2_0_is_read(judged, tmp_path):
    judged("", later=OWN_WORDS)
    (tmp_path / BASE_IMPORTS).write_text(json.dumps(["kernels"]))
    expected = Expected(load_policy().probe_rules, imports=["kernels"], reports=str(tmp_path))
    assert "the base could import it" in imports.modules_import(expected)[0].detail


@pytest.mark.parametrize(
    ("trainer", "advice"),
    [
        ("import absent", "Nothing installs absent"),
        ("import pycuda", "pycuda is CUDA-only"),
        ("import sglang", "Only a base or a component can supply sglang"),
        ("from kernels import gone", "trainer 1.0 was written for another release of kernels"),
        ("import trainer.gone", "trainer 1.0 is incomplete"),
        ("import ctypes; ctypes.CDLL('libabsent.so.3')", "libabsent.so.3 in `apt-runtime`"),
        ("raise ImportError('libcudart.so.12: cannot open shared object file')", "NVIDIA's"),
        ("raise ImportError('x.so: undefined symbol: y')", "Build it as a component"),
        ("raise ValueError('no')", "trainer 1.0 itself raises this"),
        ("import json; json.loads('')", "(raised in trainer 1.0). trainer 1.0 itself raises this"),
        ("import subprocess; subprocess.check_call('false')", "trainer 1.0 itself raises this"),
    ],
)
def test_advice_fits_the_cause(judged, trainer, advice):
    assert advice in judged("", trainer).detail


def test_advice_is_for_what_the_build_brought_and_not_for_the_bases_own_failure(judged):
    result = judged(OWN_WORDS, "import absent", name="kernels trainer", are_needed=False)
    causes, advice = result.detail.split("(raised in trainer 1.0). ")
    assert "as in the base" in causes
    assert advice.startswith("Nothing installs absent")
    assert "kernels" not in advice
