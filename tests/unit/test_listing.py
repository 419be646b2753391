"""Which files of a working folder go into an image, with real git."""

import os
import shutil
import subprocess

import pytest

from rocmimg.errors import InputError
from rocmimg.sources.tree import Tree
from tests.support.listening import Listener
from tests.support.packages import write_files
from tests.support.repositories import commit, git


def listed(folder):
    heard = Listener()
    return Tree(folder, "", live=True, progress=heard).files, heard.warnings


@pytest.fixture
def clone(tmp_path):
    """A plain clone of a repository that has a submodule."""
    commit(tmp_path / "inner", {"lib.py": "", ".gitignore": "*.log\n"})
    commit(tmp_path / "outer", {"app.py": ""})
    git(tmp_path / "outer", "submodule", "add", tmp_path / "inner", "third party/sub")
    commit(tmp_path / "outer", {})
    git(tmp_path, "clone", "outer", "my clone")
    return tmp_path / "my clone"


@pytest.mark.parametrize("folder_is_there", [True, False])
def test_missing_submodule_gives_a_command_that_fetches_it(clone, folder_is_there):
    if not folder_is_there:
        shutil.rmtree(clone / "third party")
    files, (warning,) = listed(clone)
    assert files == [".gitmodules", "app.py"]
    command = warning.split("`")[1]
    subprocess.run(command, shell=True, check=True, env=os.environ | {"GIT_ALLOW_PROTOCOL": "file"})
    write_files(clone, {"third party/sub/build.log": ""})
    assert listed(clone) == ([*files, "third party/sub/.gitignore", "third party/sub/lib.py"], [])


def test_submodule_that_was_filled_by_hand(clone):
    write_files(clone, {"third party/sub/copied.py": ""})
    assert listed(clone) == ([".gitmodules", "app.py", "third party/sub/copied.py"], [])
    assert listed(clone / "third party/sub")[0] == ["copied.py"]


def test_untracked_repository_inside_keeps_its_own_ignores(tmp_path):
    commit(tmp_path, {"app.py": ""})
    commit(tmp_path / "vendor", {"lib.py": "", ".gitignore": ".env\n", ".env": ""})
    assert listed(tmp_path) == (["app.py", "vendor/.gitignore", "vendor/lib.py"], [])


def test_tracked_folder_that_became_a_link_is_named(tmp_path):
    commit(tmp_path / "project", {"data/prompts.jsonl": ""})
    (tmp_path / "project/data").symlink_to((tmp_path / "project/data").rename(tmp_path / "disk"))
    files, (warning,) = listed(tmp_path / "project")
    assert files == ["data"]
    assert "project/data is now a link" in warning


@pytest.fixture
def member(tmp_path):
    """A project whose ignored files are named only by the repository above it."""
    commit(
        tmp_path / "repo", {".gitignore": ".env\n", "member/app.py": "", "member/.env": "TOKEN=1"}
    )
    return tmp_path / "repo/member"


def test_repository_of_another_owner_is_refused_until_it_is_trusted(member, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    if os.geteuid() == 0:
        os.chown(member.parent, 4321, 4321)
    else:
        monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    with pytest.raises(InputError, match="ignored files cannot be kept out") as caught:
        listed(member)
    subprocess.run(caught.value.hint.split("`")[1], shell=True, check=True)
    assert listed(member) == (["app.py"], [])


def test_damaged_repository_is_refused(member):
    (member.parent / ".git/index").write_text("damaged")
    with pytest.raises(InputError, match="git cannot list"):
        listed(member)


def test_repository_without_git_is_refused(member, monkeypatch):
    monkeypatch.setenv("PATH", str(member))
    with pytest.raises(InputError, match="without git"):
        listed(member)


def test_variables_of_a_git_hook_do_not_redirect_the_listing(member, tmp_path, monkeypatch):
    commit(tmp_path / "other", {"other.py": ""})
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "other/.git"))
    assert listed(member) == (["app.py"], [])


def test_folder_that_its_repository_ignores_whole(tmp_path):
    commit(tmp_path, {".gitignore": "scratch/\n", "scratch/app.py": ""})
    files, (warning,) = listed(tmp_path / "scratch")
    assert files == ["app.py"]
    assert "only the .gitignore files in it apply" in warning


def test_stray_empty_git_folder_is_no_repository(tmp_path):
    (write_files(tmp_path, {"project/app.py": ""}) / ".git").mkdir()
    assert listed(tmp_path / "project") == (["app.py"], [])
