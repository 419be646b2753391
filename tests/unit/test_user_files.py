"""The user's files are never harmed: not in the project, and not behind its links."""

import os
import random
import shutil
import stat

import pytest

from rocmimg.errors import InputError
from rocmimg.image.report import Report
from rocmimg.image.report_formats import write_report_files
from rocmimg.render.context import synchronise
from rocmimg.render.dockerfile import FOLDERS, MARKER, require_safe_output
from rocmimg.sources.tree import Tree
from rocmimg.system import storage
from tests.support.packages import write_files
from tests.support.repositories import commit, git
from tests.support.stacks import patch_adding

FILE_MODES = (0o644, 0o664, 0o600, 0o755, 0o700, 0o444, 0o4750)
FOLDER_MODES = (0o755, 0o775, 0o700, 0o2770, 0o1777)


def entries(folder):
    """Every path under the folder, without following links or entering .git."""
    for entry in sorted(folder.iterdir()):
        if entry.name != ".git":
            yield entry
            if entry.is_dir() and not entry.is_symlink():
                yield from entries(entry)


def content(path):
    if path.is_symlink():
        return f"link to {path.readlink()}"
    return path.read_bytes() if path.is_file() else "folder"


def snapshot(folder):
    return {
        path: (content(path), path.lstat().st_mode, path.lstat().st_mtime_ns)
        for path in entries(folder)
    }


class RandomUser:
    """Edits a project in the ways that have a link or a change of kind in them."""

    def __init__(self, home, seed):
        self.random = random.Random(seed)
        self.project = write_files(home / "project", {"a/a": "one", "a/b/a": "two", "b/c": "three"})
        self.disk = write_files(
            home / "disk", {"a": "theirs", "b/a": "theirs too", "c/b/a": "and this"}
        )

    def cleared_path(self):
        """A free path in the project. With few names, one kind often takes another's place."""
        path = self.project
        for _ in range(self.random.randint(0, 2)):
            path /= self.random.choice("abc")
            if path.is_symlink() or path.is_file():
                path.unlink()
            path.mkdir(exist_ok=True)
        path /= self.random.choice("abc")
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        return path

    def write_file(self):
        path = self.cleared_path()
        path.write_bytes(self.random.randbytes(4))
        path.chmod(self.random.choice(FILE_MODES))

    def make_link(self):
        path = self.cleared_path()
        target = self.random.choice(
            [self.disk / "absent", self.project, *entries(self.disk), *entries(self.project)]
        )
        path.symlink_to(self.random.choice([target, os.path.relpath(target, path.parent)]))

    def move_to_disk_and_link_back(self):
        folders = [path for path in entries(self.project) if content(path) == "folder"]
        path = self.random.choice(folders or list(entries(self.project)))
        moved = path.rename(self.disk / self.random.randbytes(4).hex())
        path.symlink_to(moved)

    def change_mode(self):
        path = self.random.choice([*entries(self.project), *entries(self.disk)])
        if not path.is_symlink():
            path.chmod(self.random.choice(FOLDER_MODES if path.is_dir() else FILE_MODES))

    def edit(self):
        edits = [self.write_file, self.make_link, self.move_to_disk_and_link_back, self.change_mode]
        for chosen in self.random.choices(edits, weights=[3, 1, 1, 3], k=8):
            chosen()


def files_and_links(folder):
    return {
        str(path.relative_to(folder)): content(path)
        for path in entries(folder)
        if content(path) != "folder"
    }


@pytest.mark.parametrize("seed", range(40))
def test_random_trees_are_copied_exactly_and_left_as_they_were(tmp_path, seed):
    home, context = tmp_path / "home", tmp_path / "context"
    user = RandomUser(home, seed)
    patch = write_files(tmp_path, {"new.patch": patch_adding("new", "text\n")}) / "new.patch"
    in_git = seed % 4 != 0
    if in_git:
        commit(user.project, {})
    for _ in range(5):
        user.edit()
        before, tree = snapshot(home), Tree(user.project, "project", live=True)
        files = {f"project/{name}": user.project / name for name in tree.files}
        try:
            synchronise(context, files, ["project"])
            patched = tree.patched([patch])
            tree.as_archive()
        finally:
            assert snapshot(home) == before
        assert files_and_links(context / "project") == files_and_links(user.project)
        assert files_and_links(patched.root) == files_and_links(user.project) | {"new": b"text\n"}
        assert not synchronise(context, files, ["project"])
        if in_git and user.random.random() < 0.5:
            git(user.project, "add", "-A")


@pytest.mark.parametrize("planted", ["project", "project/data", "project/data/file", "Dockerfile"])
def test_link_planted_in_a_context_is_replaced(tmp_path, planted):
    disk = write_files(tmp_path / "disk", {"file": "theirs", "data/file": "theirs"})
    link = tmp_path / "context" / planted
    link.parent.mkdir(parents=True)
    link.symlink_to(disk / "file" if planted.endswith("file") else disk)
    before = snapshot(disk)
    synchronise(
        tmp_path / "context", {"Dockerfile": b"new", "project/data/file": b"new"}, ["project"]
    )
    assert snapshot(disk) == before
    assert files_and_links(tmp_path / "context") == {
        "Dockerfile": b"new",
        "project/data/file": b"new",
    }


def test_hard_link_in_a_context_is_not_written_through(tmp_path):
    write_files(tmp_path, {"theirs": "theirs", "context/project/other": ""})
    os.link(tmp_path / "theirs", tmp_path / "context/project/file")
    synchronise(tmp_path / "context", {"project/file": b"new"}, ["project"])
    assert (tmp_path / "theirs").read_text() == "theirs"


def test_file_under_a_link_is_refused_before_anything_is_written(tmp_path):
    disk = write_files(tmp_path / "disk", {"file": "theirs"})
    (tmp_path / "link").symlink_to(disk)
    with pytest.raises(InputError, match="project/data would be both a file and a folder"):
        synchronise(
            tmp_path / "context",
            {"project/data": tmp_path / "link", "project/data/file": b""},
            ["project"],
        )
    assert files_and_links(disk) == {"file": b"theirs"}


def test_render_takes_only_a_folder_of_its_own(tmp_path):
    ours = write_files(
        tmp_path / "ours", {"Dockerfile": MARKER, **{f"{name}/file": "" for name in FOLDERS}}
    )
    for folder in (ours, tmp_path / "new", write_files(tmp_path / "empty", {})):
        require_safe_output(folder, [tmp_path])
    with_our_dockerfile = write_files(
        tmp_path / "theirs", {"Dockerfile": MARKER, "state/notes": ""}
    )
    for folder in (with_our_dockerfile, with_our_dockerfile / "state", ours / "Dockerfile"):
        with pytest.raises(InputError, match="rocmimg did not write it"):
            require_safe_output(folder, [])
    for source in (ours, ours / "project"):
        with pytest.raises(InputError, match="holds the source"):
            require_safe_output(ours, [source])


def test_output_that_is_a_link_leaves_its_target_alone(cli, tmp_path):
    write_files(tmp_path, {"requirements.txt": "six\n", "theirs": "theirs"})
    (tmp_path / "output").symlink_to("theirs")
    assert cli("prune", tmp_path, "-o", tmp_path / "output").status == 0
    assert content(tmp_path / "output") == b"six\n"
    assert content(tmp_path / "theirs") == b"theirs"


def test_summary_is_not_appended_through_a_link(tmp_path):
    (write_files(tmp_path, {"theirs": "theirs"}) / "summary").symlink_to("theirs")
    with pytest.raises(InputError, match="is a link"):
        write_report_files({"image": Report([])}, None, tmp_path / "summary")
    assert content(tmp_path / "theirs") == b"theirs"


def test_output_that_is_a_pipe_is_written_to(cli, tmp_path):
    pipe = write_files(tmp_path, {"requirements.txt": "six\n"}) / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        cli("prune", tmp_path, "-o", pipe)
        assert reader.read() == b"six\n"
    assert stat.S_ISFIFO(pipe.lstat().st_mode)


@pytest.mark.parametrize("name", ["{home}/theirs", "../theirs", "steps/../../theirs", ".."])
def test_no_name_leads_out_of_a_context_or_the_cache(tmp_path, name):
    name, before = (
        name.format(home=tmp_path),
        snapshot(write_files(tmp_path, {"theirs/notes": "keep"})),
    )
    with pytest.raises(InputError, match="outside the build's context"):
        synchronise(tmp_path / "context", {name: b""}, ["steps"])
    with pytest.raises(InputError, match="cannot name an entry"):
        storage.cached_folder("test", name, lambda _: None)
    assert snapshot(tmp_path) == before
