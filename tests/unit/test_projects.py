"""Where a project's requirements and sources come from."""

import hashlib

import pytest

from rocmimg.errors import InputError, RefusedError
from rocmimg.image.inventory import Installed
from rocmimg.recipe.load import source_from_flag
from tests.support.packages import metadata, project_files, tar_gz, wheel, write_files
from tests.support.planning import finding, locked, modelled
from tests.support.repositories import commit, git


@pytest.fixture(autouse=True)
def releases(index):
    for name in "abc":
        index.wheel(name, "1.0")
        index.wheel(name, "2.0")


def test_extras_that_refer_to_themselves_and_groups(plan):
    extras = {"train": ["a", "App[base]"], "base": ["b<2", "app[train]"], "other": ["vllm"]}
    groups = {"dev": [{"include-group": "Lint"}], "lint": ["c", "torch"]}
    files = project_files(
        "app", project={"optional-dependencies": extras}, **{"dependency-groups": groups}
    )
    assert locked(plan(files=files, recipe={"extras": ["train"], "groups": ["dev"]})) == {
        "a": "2.0",
        "b": "1.0",
        "c": "2.0",
    }
    with pytest.raises(InputError, match=r"no extra 'trian'\. Did you mean 'train'"):
        plan(files=files, recipe={"extras": ["trian"]})


def test_markers_are_judged_for_the_base(plan):
    requires = [
        "a; python_version < '3.11'",
        "b; python_version >= '3.11'",
        "vllm; sys_platform == 'darwin'",
    ]
    assert locked(plan(*requires, base=modelled(python="3.10.12"))) == {"a": "2.0"}


def test_requirements_files_with_includes_constraints_and_paths(plan):
    files = {
        "requirements.txt": (
            "--index-url https://cuda.example.invalid\n-r more/base.txt\n-c limits.txt\n-e ./gym\n"
        ),
        "more/base.txt": "a  # the first\ntorch==2.10.0 \\\n  --hash=sha256:00\n",
        "limits.txt": "a<2\nc<2\n",
        **{f"gym/{name}": text for name, text in project_files("gym", ["b"]).items()},
    }
    result = plan(files=files)
    assert locked(result) == {"a": "1.0", "b": "2.0"}
    assert list(result.needs.local) == ["gym"]
    assert result.needs.pruned["more/base.txt"].text == "a  # the first\n"
    assert finding(result, "dropped", "--index-url")


def test_dynamic_dependencies_come_from_the_backend(plan):
    result = plan(
        files=project_files("app", ["a", "torch==2.1", 'b; extra == "x"'], dynamic=True),
        recipe={"extras": ["x"]},
    )
    assert locked(result) == {"a": "2.0", "b": "2.0"}
    assert finding(result, "dropped", "torch").warning


def test_setuptools_file_directive_needs_no_backend(plan):
    tool = {"setuptools": {"dynamic": {"dependencies": {"file": ["deps.in"]}}}}
    files = project_files("app", dynamic=True, on_build="raise SystemExit", tool=tool) | {
        "deps.in": "a\n"
    }
    assert locked(plan(files=files)) == {"a": "2.0"}


def test_uv_tables_are_neither_copied_nor_ignored_whole(plan, index, tmp_path):
    index.wheel("gym", "9.0")
    index.wheel("router", "9.0")
    index.wheel("b", "3.0rc1")
    fork = index.add("elsewhere", *wheel("router", "0.1", ["b"]))
    revision = commit(tmp_path / "bridge", project_files("bridge", ["c"]))
    sources = {
        "gym": {"path": "gym", "editable": True},
        "router": [{"url": fork, "marker": "sys_platform == 'linux'"}],
        "bridge": {"git": (tmp_path / "bridge").as_uri(), "branch": "main"},
        "a": {"index": "cuda"},
    }
    uv = {
        "sources": sources,
        "index": [{"name": "cuda", "url": "https://cuda.example.invalid"}],
        "prerelease": "allow",
    }
    uv |= {"override-dependencies": ["c<2", "torch==2.1"], "exclude-dependencies": ["a"]}
    files = project_files("app", ["gym", "router", "bridge", "a"], tool={"uv": uv})
    result = plan(
        files=files | {f"gym/{name}": text for name, text in project_files("gym").items()}
    )
    assert locked(result) == {"a": "2.0", "b": "2.0", "c": "1.0"}
    assert (list(result.needs.local), result.versions["router"]) == (["app", "gym"], "0.1")
    assert result.lock.sources[f"{(tmp_path / 'bridge').as_uri()}@main"] == revision
    dropped = {row.name for row in result.findings if row.action == "dropped"}
    assert dropped == {
        "tool.uv.index",
        "tool.uv.prerelease",
        "tool.uv.exclude-dependencies",
        "a",
        "index of a",
        "torch",
    }


def test_cuda_label_is_taken_off_a_pin(plan):
    assert locked(plan("a==1.0+cu.13.0.torch.2.11")) == {"a": "1.0"}


def test_project_that_needs_another_python_is_refused(plan):
    with pytest.raises(RefusedError, match=r"needs Python >=3\.13, and the base has 3\.12\.3"):
        plan(files=project_files("app", project={"requires-python": ">=3.13"}))


def test_older_copy_of_the_project_in_the_base_is_replaced(plan):
    result = plan(base=modelled(Installed("app", "0.9", kind="editable")))
    assert (result.removed, "app" in result.protected) == (["app"], False)


@pytest.mark.parametrize("kind", ["archive", "url", "pypi", "git", "wheel"])
def test_every_kind_of_source(plan, index, tmp_path, kind):
    files = project_files("real", ["a<2"])
    archive = write_files(tmp_path, {"real.tar.gz": tar_gz(files, "real-1.0")}) / "real.tar.gz"
    index.wheel("binary", "1.0", ["a<2"])
    sources = {
        "archive": lambda: str(archive),
        "url": lambda: index.sdist("real", "1.0", ["a<2"]),
        "pypi": lambda: index.sdist("real", "1.0", ["a<2"]) and "pypi:real==1.0",
        "git": lambda: f"{tmp_path / 'repo'}@{commit(tmp_path / 'repo', files)}",
        "wheel": lambda: "binary==1.0",
    }
    assert locked(plan(files={}, recipe={"source": source_from_flag(sources[kind]())})) == {
        "a": "1.0"
    }


@pytest.mark.parametrize("rev", ["main", "v1", "short"])
def test_lock_pins_a_ref_to_its_commit(plan, tmp_path, rev):
    repo = tmp_path / "repo"
    first = commit(repo, project_files("real", ["a"]))
    git(repo, "tag", "-am", "Release", "v1")
    recipe = {"source": {"git": str(repo), "rev": first[:9] if rev == "short" else rev}}
    lock = plan(recipe=recipe).lock
    assert list(lock.sources.values()) == [first]
    commit(repo, project_files("real", ["b"]))
    git(repo, "tag", "-fam", "Moved", "v1")
    assert locked(plan(recipe=recipe, previous=lock, frozen=True)) == {"a": "2.0"}


def test_unknown_ref_is_bad_input(plan, tmp_path):
    commit(tmp_path / "repo", {"x": ""})
    for rev, words in (("mian", "no branch or tag 'mian'"), ("1" * 40, "has no commit")):
        with pytest.raises(InputError, match=words):
            plan(recipe={"source": {"git": str(tmp_path / "repo"), "rev": rev}})


def test_lock_pins_an_address_to_its_hash(plan, index, tmp_path, monkeypatch):
    url = index.sdist("real", "1.0", ["a"])
    lock = plan(recipe={"source": {"url": url}}).lock
    assert lock.sources == {url: hashlib.sha256(index.files["real-1.0.tar.gz"][1]).hexdigest()}
    index.sdist("real", "1.0", ["b"])
    monkeypatch.setenv("ROCMIMG_CACHE_DIR", str(tmp_path / "another machine"))
    with pytest.raises(RefusedError, match="not the pinned"):
        plan(recipe={"source": {"url": url}}, previous=lock)


@pytest.mark.parametrize(
    ("flag", "table"),
    [
        (
            "https://example.invalid/org/repo@v1",
            {"git": "https://example.invalid/org/repo", "rev": "v1"},
        ),
        (
            "git@example.invalid:org/repo.git@feature/x",
            {"git": "git@example.invalid:org/repo.git", "rev": "feature/x"},
        ),
        (
            "https://me:pw@example.invalid/repo@abc",
            {"git": "https://me:pw@example.invalid/repo", "rev": "abc"},
        ),
        ("https://example.invalid/a-1.tar.gz", {"url": "https://example.invalid/a-1.tar.gz"}),
    ],
)
def test_source_flag(flag, table):
    assert source_from_flag(flag) == table


@pytest.mark.parametrize(
    "flag", ["no/such/folder", "https://me@example.invalid/repo", "git@example.invalid:repo"]
)
def test_source_flag_without_a_ref_is_refused(flag):
    with pytest.raises(InputError, match="does not exist"):
        source_from_flag(flag)


def test_project_cannot_reach_outside_its_folder(plan, tmp_path):
    write_files(tmp_path / "secret", project_files("secret") | {"list.txt": "a\n"})
    for line in ("-r ../secret/list.txt", "-e ../secret"):
        with pytest.raises(InputError, match="outside the project"):
            plan(files={"requirements.txt": line})
    (tmp_path / "app/requirements.txt").unlink()
    (tmp_path / "app/requirements.txt").symlink_to(tmp_path / "secret/list.txt")
    with pytest.raises(InputError, match="outside the project"):
        plan(files={})


@pytest.mark.parametrize("line", ['name = "Mon projet é"', 'name = ""', ""])
def test_project_without_a_valid_name_is_bad_input(plan, line):
    with pytest.raises(InputError, match="is not a package's name"):
        plan(files={"pyproject.toml": f'[project]\n{line}\nversion = "1"\n'})


def test_debian_package_with_an_odd_name_or_version_does_not_stop_the_plan(plan):
    base = modelled(
        Installed("distro-info", "1.1build1", kind="system"),
        Installed("odd name", "1.0", kind="system"),
    )
    assert locked(plan("a", base=base)) == {"a": "2.0"}


def test_password_in_the_recipe_reaches_neither_manifest_nor_lock_nor_source(plan, index):
    url = index.add("elsewhere", *wheel("a", "3.0")).replace("//", "//me:hunter22@")
    result = plan("a", recipe={"add": [f"a @ {url}"]})
    assert result.versions["a"] == "3.0"
    assert "hunter22" not in result.needs.pruned["pyproject.toml"].text + result.lock.dumps() + str(
        result.to_json()
    )
    assert "rocmimg.toml" not in result.source.files


@pytest.mark.parametrize("declared", [{}, {"requires": []}, {"requires": [], "version": "1.0"}])
@pytest.mark.parametrize("stated_by", ["pyproject.toml", "backend", "wheel"])
def test_component_for_another_python_is_refused(plan, tmp_path, declared, stated_by):
    files = project_files("part", dynamic=True, project={"requires-python": ">=3.13"})
    if stated_by == "backend":
        files = project_files("part", dynamic=True) | {
            "METADATA.in": metadata("part", "1.0", python=">=3.13")
        }
        declared = {}  # with both `version` and `requires` the backend is never asked
    path = write_files(tmp_path / "part", files)
    if stated_by == "wheel":
        name, data = wheel("part", "1.0", python=">=3.13")
        path = write_files(tmp_path, {name: data}) / name
    with pytest.raises(RefusedError, match=r"part needs Python >=3\.13, and the base has 3\.12\.3"):
        plan(recipe={"components": [{"name": "part", "path": str(path), **declared}]})


def test_wheel_by_address_for_another_python_is_refused(plan, index):
    url = index.wheel("part", "1.0", python=">=3.13")
    for arguments in ({"recipe": {"source": {"url": url}}}, {"recipe": {"add": [f"part @ {url}"]}}):
        with pytest.raises(RefusedError, match=r"part needs Python >=3\.13"):
            plan(**arguments)
