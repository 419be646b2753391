"""`native-libraries`, on files that gcc links. glibc's own loader is the oracle."""

import os
import sys

import pytest

from rocmimg.probe.checks.loader import Loader
from tests.support.containers import execute, only
from tests.support.environments import UV, FakeEnvironment
from tests.support.packages import Index, metadata, write_files

HIP = "libamdhip64.so.7"
USES_HIP = "void hipInit(void); void PyInit_ops(void) { hipInit(); }"


def link(path, source, *flags, versions=None):
    """Make a shared library."""
    path.parent.mkdir(parents=True, exist_ok=True)
    code = path.with_name("code.c")
    code.write_text(source)
    script = path.with_name("versions.map")
    if versions:
        script.write_text(versions)
        flags += (f"-Wl,--version-script={script}",)
    flags += (f"-Wl,-soname,{path.name}",)
    execute("gcc", "-shared", "-fPIC", "-Wl,--no-as-needed", code, "-o", path, *flags)
    return path


def hip(folder, version="hip_7.0", function="hipInit"):
    return link(folder / HIP, f"void {function}(void) {{}}", versions=f"{version} {{ *; }};")


def beside_itself(folder):
    return link(folder / "ops.so", USES_HIP, hip(folder), "-Wl,-rpath,$ORIGIN")


def with_no_search_path(folder):
    return link(folder / "ops.so", USES_HIP, hip(folder))


def with_a_lost_symbol(folder):
    module = beside_itself(folder)
    hip(folder, function="renamed")
    return module


def with_a_lost_version(folder):
    module = beside_itself(folder)
    hip(folder, version="hip_6.0")
    return module


def with_a_weak_symbol(folder):
    return link(folder / "ops.so", f"__attribute__((weak)) {USES_HIP}")


def with_a_symbol_of_python(folder):
    return link(folder / "ops.so", USES_HIP.replace("hipInit", "PyErr_Clear"))


def through_a_helper(folder, tags):
    helper = link(folder / "libs/libhelper.so", USES_HIP, hip(folder / "libs"))
    return link(folder / "ops.so", "", helper, f"-Wl,{tags},-rpath,$ORIGIN/libs")


def with_an_rpath_that_helpers_inherit(folder):
    return through_a_helper(folder, "--disable-new-dtags")


def with_a_runpath_that_they_do_not(folder):
    return through_a_helper(folder, "--enable-new-dtags")


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (beside_itself, None),
        (with_a_weak_symbol, None),
        (with_a_symbol_of_python, None),
        (with_an_rpath_that_helpers_inherit, None),
        (with_no_search_path, f"it needs {HIP}, which is not found"),
        (with_a_lost_symbol, "nothing defines hipInit"),
        (with_a_lost_version, f"it needs hip_7.0, which {{folder}}/{HIP} lacks"),
        (with_a_runpath_that_they_do_not, f"its libhelper.so needs {HIP}, which is not found"),
    ],
)
def test_loader_agrees_with_dlopen(tmp_path, make, problem):
    module = make(tmp_path)
    script = "import ctypes, os, sys; ctypes.CDLL(sys.argv[1], os.RTLD_NOW)"
    opened = execute(sys.executable, "-S", "-c", script, module, status=None)
    assert (opened.status == 0) == (problem is None)
    problems = [problem.format(folder=tmp_path)] if problem else []
    assert Loader([]).load(str(module)).problems == problems


def test_library_path_counts(tmp_path, monkeypatch):
    module = with_no_search_path(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/nowhere:{tmp_path}")
    assert Loader([]).load(str(module)).problems == []


def test_what_python_code_may_have_loaded_counts(tmp_path):
    linked = with_no_search_path(tmp_path)
    unlinked = link(tmp_path / "unlinked.so", USES_HIP)
    loader = Loader([str(tmp_path / HIP)])
    assert loader.load(str(linked)).problems == []
    assert loader.load(str(unlinked)).problems == []


def test_damaged_file_is_never_called_sound(tmp_path):
    module = beside_itself(tmp_path)
    for length in range(module.stat().st_size - 1, 0, -397):
        os.truncate(module, length)
        assert Loader([]).load(str(module)).unreadable == [str(module)]


@pytest.fixture
def environment(tmp_path):
    index = Index()
    index.close()
    return FakeEnvironment(tmp_path, index)


def install(environment, name, make):
    module = make(environment.site / name)
    files = {"METADATA": metadata(name, "1.0"), "RECORD": f"{name}/{module.name},,\n"}
    write_files(environment.site / f"{name}-1.0.dist-info", files)


def judge(environment):
    ran = environment.rocmimg("check", "--json", *only("native-libraries"), status=None)
    result = ran.checks["native-libraries"]
    return result["status"], result["detail"]


def test_fault_in_what_was_added_fails_and_with_no_base_known_warns(environment):
    environment.rocmimg("guard")
    install(environment, "scatter", with_no_search_path)
    status, detail = judge(environment)
    assert status == "failed"
    assert f"scatter/ops.so of scatter 1.0: it needs {HIP}" in detail
    environment.rocmimg("guard", "--undo")
    assert judge(environment)[0] == "warning"


def test_engine_whose_module_lacks_a_symbol_fails(environment):
    install(environment, "vllm", with_a_lost_symbol)
    status, detail = judge(environment)
    assert status == "failed"
    assert "vllm/ops.so of vllm 1.0: nothing defines hipInit" in detail


@pytest.mark.parametrize(
    ("release", "words"),
    [
        ("0.49.2", "looks for libbitsandbytes_rocm712.so, and has only libbitsandbytes_rocm62.so"),
        ("0.50.2", "libbitsandbytes_rocm72.so of bitsandbytes 0.50.2: it needs lib"),
    ],
)
def test_bitsandbytes_is_judged_by_the_library_that_it_would_choose(environment, release, words):
    write_files(environment.site, {"torch/version.py": "hip = '7.12.60610'\n"})
    environment.rocmimg("guard")
    options = ["--no-config", "--no-deps", f"--python={environment.venv}"]
    execute(UV, "pip", "install", *options, f"bitsandbytes=={release}")
    status, detail = judge(environment)
    assert status == "failed"
    assert words in detail
    assert detail.count(" of bitsandbytes") <= 1
