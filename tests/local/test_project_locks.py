"""The versions of a project's own lock are preferred, and the plan lists each departure."""

import os
import sys

import pytest
import tomlkit
from uv import find_uv_bin

from rocmimg.errors import InputError
from rocmimg.image.inventory import Installed
from tests.support.containers import execute
from tests.support.packages import project_files, write_files
from tests.support.planning import finding, locked, modelled
from tests.support.repositories import commit


def uv_lock(**versions):
    source = {"registry": "https://index.example.invalid"}
    packages = [{"name": name, "version": pin, "source": source} for name, pin in versions.items()]
    return {"uv.lock": tomlkit.dumps({"version": 1, "package": packages})}


def run_uv(folder, *arguments):
    env = os.environ | {"UV_CACHE_DIR": str(folder.parent / "uv-cache")}
    execute(find_uv_bin(), *arguments, f"--python={sys.executable}", cwd=folder, env=env)


@pytest.fixture(autouse=True)
def releases(index):
    index.wheel("a", "1.0", ["b"])
    index.wheel("b", "1.0")


def publish_newer(index):
    index.wheel("a", "2.0", ["b"])
    index.wheel("b", "2.0")


@pytest.mark.parametrize("name", ["uv.lock", "pylock.toml"])
def test_lock_that_uv_wrote(plan, index, tmp_path, name):
    folder = write_files(tmp_path / "theirs", project_files("app", ["a"]))
    run_uv(folder, "export", "--format=pylock.toml", "-o", "pylock.toml")
    publish_newer(index)
    result = plan(files=project_files("app", ["a"]) | {name: (folder / name).read_text()})
    assert locked(result) == {"a": "1.0", "b": "1.0"}
    assert finding(result, "kept", name).reason.startswith("2 of the versions")


def test_poetrys_lock(plan, index):
    publish_newer(index)
    packages = [
        {"name": "A", "version": "1.0"},
        {"name": "b", "version": "1.0", "markers": {"main": "python_version >= '3.11'"}},
        {"name": "b", "version": "2.0", "markers": "python_version < '3.11'"},
    ]
    lock = tomlkit.dumps({"package": packages, "metadata": {"lock-version": "2.1"}})
    files = project_files("app", ["a"]) | {"poetry.lock": lock}
    assert locked(plan(files=files)) == {"a": "1.0", "b": "1.0"}


def test_conflicting_extras_each_get_their_own_version(plan, index, tmp_path):
    index.wheel("b", "2.0")
    index.wheel("b", "3.0")
    tables = {"optional-dependencies": {"old": ["b<3"], "new": ["b>=3"]}}
    uv = {"conflicts": [[{"extra": "old"}, {"extra": "new"}]]}
    files = project_files("app", ["a"], project=tables, tool={"uv": uv})
    folder = write_files(tmp_path / "theirs", files)
    run_uv(folder, "lock")
    index.wheel("b", "2.5")
    files["uv.lock"] = (folder / "uv.lock").read_text()
    assert locked(plan(files=files, recipe={"extras": ["old"]}))["b"] == "2.0"


def test_branch_stays_at_the_tested_commit(plan, tmp_path):
    tested = commit(tmp_path / "lib", project_files("lib"))
    sources = {"lib": {"git": (tmp_path / "lib").as_uri(), "branch": "main"}}
    files = project_files("app", ["lib"], tool={"uv": {"sources": sources}})
    folder = write_files(tmp_path / "theirs", files)
    run_uv(folder, "lock")
    commit(tmp_path / "lib", project_files("lib", version="2.0"))
    result = plan(files=files | {"uv.lock": (folder / "uv.lock").read_text()})
    assert list(result.lock.sources.values()) == [tested]


def test_recipe_switches_it_off(plan, index):
    publish_newer(index)
    files = project_files("app", ["a"]) | uv_lock(a="1.0")
    result = plan(files=files, recipe={"project-lock": False})
    assert locked(result)["a"] == "2.0"
    assert "project-lock = false" in finding(result, "dropped", "uv.lock").reason


def test_recipe_names_another_file(plan, index):
    publish_newer(index)
    files = project_files("app", ["a"]) | uv_lock(a="2.0") | {"x.lock": uv_lock(a="1.0")["uv.lock"]}
    assert locked(plan(files=files, recipe={"project-lock": "x.lock"}))["a"] == "1.0"


def test_each_departure_has_its_true_reason(plan, index):
    publish_newer(index)
    index.wheel("gone", "2.0")
    base = modelled(Installed("vllm", "0.23", ["b>=2"], rocm=True), Installed("b", "2.0"))
    lock = uv_lock(a="1.0", b="1.0", gone="1.0", torch="2.6.0+cu124")
    files = project_files("app", ["a", "gone", "torch"]) | lock
    result = plan(files=files, base=base, recipe={"add": ["a>=2"]})
    reasons = {row.name: row.reason for row in result.findings if row.action == "departed"}
    assert reasons == {
        "a": "the project or recipe asks for a>=2",
        "b": "vllm needs b>=2",
        "gone": "the index has no 1.0 for this Python, or none before `exclude-newer`",
        "torch": "the base provides 2.10.0+rocm7.2, which is protected",
    }


def test_base_moves_only_for_what_the_project_itself_uses(plan, index):
    index.wheel("sympy", "1.0")
    torch = Installed("torch", "2.10.0", ["sympy"], rocm=True)
    base = modelled(torch, Installed("b", "2.0"), Installed("sympy", "2.0"))
    files = project_files("app", ["a", "torch"]) | uv_lock(b="1.0", sympy="1.0")
    result = plan(files=files, base=base)
    assert locked(result) == {"a": "1.0", "b": "1.0"}
    assert finding(result, "changed", "b").reason == "uv.lock has this version"


def test_base_package_stays_at_its_locked_version_when_something_else_changes(plan, index):
    index.wheel("more", "1.0")
    base = modelled(Installed("b", "2.0"))
    first = plan(files=project_files("app", ["a"]) | uv_lock(b="1.0"), base=base)
    grown = plan(files=project_files("app", ["a", "more"]), base=base, previous=first.lock)
    assert locked(grown) == {"a": "1.0", "b": "1.0", "more": "1.0"}


def test_committed_lock_comes_first_and_the_last_runs_does_not(project, index):
    publish_newer(index)
    project.write(["a"], files=uv_lock(a="1.0"))
    assert project.planned()["packages"]["a"] == "1.0"
    project.write(["a"], files=uv_lock(a="2.0"))
    assert project.planned()["packages"]["a"] == "2.0"
    project.run("lock")
    project.write(["a"], files=uv_lock(a="1.0"))
    planned = project.planned("--locked")
    assert planned["packages"]["a"] == "2.0"
    assert "rocmimg's own lock comes first" in planned["departed"][0]["reason"]
    assert project.planned("--upgrade")["packages"]["a"] == "1.0"


@pytest.mark.parametrize("text", ["version = 1\n[[package]]\nname = 'a'\n", "lock-version = '9'\n"])
def test_damaged_lock_names_the_way_out(plan, text):
    with pytest.raises(InputError, match="not a lock that rocmimg can read") as refusal:
        plan(files=project_files("app", ["a"]) | {"uv.lock": text})
    assert "project-lock = false" in refusal.value.hint
