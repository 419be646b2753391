"""The folder that `run --mount-source` mounts. test_contract.py runs it on each engine."""

import shutil

import pytest

from rocmimg.image.source_record import SourceRecord
from rocmimg.launch.working_copy import WorkingCopy
from rocmimg.sources.tree import Tree
from tests.support.packages import write_files

SOURCE = {
    "pyproject.toml": "whole",
    "app/main.py": "one",
    "app/old/gone.py": "",
    ".gitignore": "*.so",
}
GENERATED = {"pyproject.toml": "pruned", "app/_version.py": "1.0", "app/_C.so": "for ROCm"}


@pytest.fixture
def copy(tmp_path):
    checkout = write_files(tmp_path / "checkout", SOURCE)
    record = SourceRecord(
        root="/workspace/app",
        files=Tree(checkout, "", live=True).identities,
        manifests=["pyproject.toml"],
        exclude=["/data"],
        include=[],
        is_patched=False,
    )
    generated = write_files(tmp_path / "generated", GENERATED)
    copy = WorkingCopy(checkout, record, generated, tmp_path / "copy")
    seen(copy)
    return copy


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def seen(copy, restore=True):
    copy.update(copy.sources(), restore=restore)
    return contents(copy.project)


def test_generated_files_lie_over_the_checkout_which_is_not_written_to(copy):
    assert seen(copy) == SOURCE | GENERATED
    assert contents(copy.checkout) == SOURCE


def test_edit_of_the_same_size_is_copied_and_its_bytecode_goes(copy):
    write_files(copy.project, {"app/__pycache__/main.cpython-312.pyc": ""})
    write_files(copy.checkout, {"app/main.py": "two"})
    assert seen(copy) == SOURCE | GENERATED | {"app/main.py": "two"}


def test_edit_wins_over_what_the_build_made_of_a_file(copy):
    write_files(copy.checkout, {"pyproject.toml": "edited"})
    assert (seen(copy)["pyproject.toml"], copy.has_changed("pyproject.toml")) == ("edited", True)


def test_hosts_own_build_products_and_secrets_stay_out(copy):
    own = {"app/_C.so": "for CUDA", "app/_version.py": "0", ".env": "TOKEN=x", "data/big": ""}
    write_files(copy.checkout, own)
    assert seen(copy) == SOURCE | GENERATED


def test_removed_package_leaves_no_folder_to_import(copy):
    write_files(copy.project, {"app/old/__pycache__/gone.cpython-312.pyc": ""})
    shutil.rmtree(copy.checkout / "app/old")
    seen(copy)
    assert not (copy.project / "app/old").exists()


def test_what_a_container_wrote_stays(copy):
    write_files(copy.project, {"outputs/model": "weights", "app/old/log": "text"})
    shutil.rmtree(copy.checkout / "app/old")
    assert {"outputs/model", "app/old/log"} <= seen(copy).keys()


def test_file_that_a_container_changed_is_restored_only_by_the_next_run(copy):
    write_files(copy.project, {"app/main.py": "by the container"})
    assert seen(copy, restore=False)["app/main.py"] == "by the container"
    assert seen(copy)["app/main.py"] == "one"


def test_file_and_folder_may_trade_places(copy):
    shutil.rmtree(copy.checkout / "app/old")
    (copy.checkout / "app/main.py").unlink()
    write_files(copy.checkout, {"app/old": "a file", "app/main.py/inner": "a folder"})
    files = seen(copy)
    assert (files["app/old"], files["app/main.py/inner"]) == ("a file", "a folder")


def test_nothing_is_written_through_a_link_that_a_container_left(copy, tmp_path):
    elsewhere = write_files(tmp_path / "elsewhere", {"main.py": "mine"})
    shutil.rmtree(copy.project / "app")
    (copy.project / "app").symlink_to(elsewhere)
    assert seen(copy) == SOURCE | GENERATED
    assert contents(elsewhere) == {"main.py": "mine"}
