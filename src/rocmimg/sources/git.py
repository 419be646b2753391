"""Runs git: to fetch one commit of a repository elsewhere, and to read the user's folder."""

from __future__ import annotations

import datetime
import os
import re
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rocmimg.errors import InputError, ServiceError, SilenceError
from rocmimg.progress import Progress
from rocmimg.secrets import redact, without_credentials
from rocmimg.system import process, storage
from rocmimg.system.settings import silence_limit

#: A hook or a CI job may have pointed these at another repository.
_NOT_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_CEILING_DIRECTORIES")
_SUBMODULE_MODE = "160000"
#: The output of `git describe --long`, for a tag that is a version.
_DESCRIPTION = re.compile(
    r"v?(?P<tag>\d+(?:\.\d+)*(?:(?:a|b|rc)\d+)?(?:\.post\d+)?)"
    r"-(?P<distance>\d+)-(?P<commit>g\w{7})\w*"
)


def _git(
    folder: Path,
    *arguments: str | Path,
    on_line: Callable[[str], None] = lambda _: None,
    **variables: str,
) -> process.Completed:
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    env |= {"GIT_TERMINAL_PROMPT": "0", **variables}
    # A small fetch is otherwise unpacked object by object, which reports no progress to a pipe.
    settings = ["-c", "core.autocrlf=false", "-c", "fetch.unpackLimit=1"]
    command = ["git", *settings, *arguments]
    return process.watch(command, on_line, silence=silence_limit(), cwd=folder, env=env)


@dataclass(frozen=True)
class Remote:
    """A repository at an address.

    Commands ask for --progress, so that a slow server can be told from a dead one.
    """

    url: str
    progress: Progress

    def resolve(self, rev: str) -> str:
        """Return the full id of a branch, a tag or a shortened id."""
        if re.fullmatch(r"[0-9a-fA-F]{40}", rev):
            return rev.lower()
        self.progress.step(f"Looking up {rev} in {without_credentials(self.url)}")
        with storage.scratch() as folder:
            listing = self._must(folder, "ls-remote", self.url, rev, f"{rev}^{{}}")
            refs = {name: commit for commit, name in map(str.split, listing.splitlines())}
            for name in (f"refs/tags/{rev}^{{}}", f"refs/tags/{rev}", f"refs/heads/{rev}", rev):
                if name in refs:
                    return refs[name]
            if not re.fullmatch(r"[0-9a-fA-F]{7,39}", rev):
                message = f"{redact(self.url)} has no branch or tag {rev!r}"
                raise InputError(message, "Correct `rev`.")
            self._start(folder)
            return self._find_in_history(folder, rev)

    def tags(self) -> list[str]:
        """Return the names of its tags."""
        self.progress.step(f"Listing the tags of {without_credentials(self.url)}")
        with storage.scratch() as folder:
            listing = self._must(folder, "ls-remote", "--tags", "--refs", self.url)
        return [line.partition("refs/tags/")[2] for line in listing.splitlines()]

    def time_of(self, commit: str) -> int:
        """Return when a commit was made, in seconds."""
        with storage.scratch() as folder:
            self._start(folder)
            fetch = ["fetch", "--progress", "--depth=1", "--filter=tree:0", "origin", commit]
            if self._try(folder, *fetch).status:
                self._find_in_history(folder, commit)
            return int(
                self._must(folder, "log", "-1", "--no-show-signature", "--format=%ct", commit)
            )

    def check_out(self, commit: str, submodules: bool, folder: Path) -> None:
        """Fill an empty folder with the commit's files."""
        self.progress.step(f"Fetching {without_credentials(self.url)} at {commit[:12]}")
        self._start(folder)
        if self._try(folder, "fetch", "--progress", "--depth=1", "origin", commit).status:
            self._find_in_history(folder, commit)  # some servers hand out only whole branches
        self._must(folder, "checkout", "--progress", "--detach", commit)
        if submodules:
            update = ["submodule", "update", "--progress", "--init", "--recursive"]
            # Only a repository on this machine may name submodules on this machine.
            if self.url.startswith(("/", "file:")):
                update = ["-c", "protocol.file.allow=always", *update]
            if self._try(folder, *update, "--depth=1").status:
                self._must(folder, *update)
        shutil.rmtree(folder / ".git")  # it holds the address, credentials included

    def version_of(self, commit: str) -> str:
        """Return a version from the tag that is nearest to the commit."""
        self.progress.step(f"Reading the tags of {without_credentials(self.url)}")
        with storage.scratch() as folder:
            self._start(folder)
            self._must(folder, "fetch", "--progress", "--tags", "--filter=tree:0", "origin", commit)
            return described_version(folder, commit) or f"0+g{commit[:7]}"

    def _start(self, folder: Path) -> None:
        self._must(folder, "init", "--quiet")
        # Relative addresses of submodules start from it.
        self._must(folder, "remote", "add", "origin", self.url)

    def _find_in_history(self, folder: Path, rev: str) -> str:
        every_branch = "+refs/heads/*:refs/remotes/origin/*"
        self._must(folder, "fetch", "--progress", "--tags", "origin", every_branch)
        found = self._try(folder, "rev-parse", "--verify", "--quiet", f"{rev}^{{commit}}")
        if found.status:
            raise InputError(f"{redact(self.url)} has no commit {rev}", "Correct `rev`.")
        return found.stdout.strip()

    def _try(self, folder: Path, *arguments: str) -> process.Completed:
        try:
            return _git(folder, *arguments, on_line=self.progress.output)
        except SilenceError as error:
            raise ServiceError(f"cannot fetch {redact(self.url)}: {error}", error.hint) from error

    def _must(self, folder: Path, *arguments: str) -> str:
        done = self._try(folder, *arguments)
        if done.status:
            raise ServiceError(
                f"cannot fetch {redact(self.url)}:\n{done.last_lines(5)}",
                "Check the address, the network and your git credentials; "
                "--source takes a local copy.",
            )
        return done.stdout


def head(folder: Path) -> str | None:
    """Return the commit of a working folder, if it has one."""
    if not shutil.which("git"):
        return None
    return _git(folder, "rev-parse", "--verify", "--quiet", "HEAD").stdout.strip() or None


def commit_date(folder: Path) -> datetime.date | None:
    """Return the day (UTC) of a working folder's commit, if it has one."""
    if not head(folder):
        return None
    seconds = int(_git(folder, "log", "-1", "--no-show-signature", "--format=%ct").stdout)
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).date()


def tracked_files(folder: Path) -> list[str]:
    """Return the paths in a folder that git tracks. If it cannot tell, there are none."""
    listed = _git(folder, "ls-files", "-z", "--cached", "--recurse-submodules").stdout
    return list(filter(None, listed.split("\0")))


def changed_files(folder: Path) -> list[str]:
    """Return the tracked paths in a folder that differ from its commit."""
    prefix = _git(folder, "rev-parse", "--show-prefix").stdout.rstrip("\n")
    options = ["--porcelain", "-z", "--no-renames", "--untracked-files=no"]
    # Without the first option, git would write its index.
    listed = _git(folder, "--no-optional-locks", "status", *options, ".").stdout
    return [entry[3:].removeprefix(prefix) for entry in listed.split("\0") if entry]


def described_version(folder: Path, rev: str = "HEAD") -> str | None:
    """Return a version from the nearest tag, if there is one."""
    if not shutil.which("git"):
        return None
    options = ["--tags", "--long", "--match=v[0-9]*", "--match=[0-9]*"]
    match = _DESCRIPTION.fullmatch(_git(folder, "describe", *options, rev).stdout.strip())
    if not match:
        return None
    if match["distance"] == "0":
        return match["tag"]
    # The distance goes in the local part, so that pins on the tagged release still match.
    return f"{match['tag']}+{match['distance']}.{match['commit']}"


def apply(patch: Path, folder: Path) -> process.Completed:
    """Apply a patch to a folder, which need not be a repository."""
    # Inside another repository, git would skip every file and still succeed.
    ceiling = str(folder.parent)
    return _git(folder, "apply", "--whitespace=nowarn", patch, GIT_CEILING_DIRECTORIES=ceiling)


def working_files(folder: Path, repository: Path) -> tuple[list[str], set[str]]:
    """Return the paths in `folder` that are tracked or not ignored, and which are submodules."""
    done = _git(folder, "ls-files", "-z", "-t", "--stage", "--others", "--exclude-standard")
    if done.status:
        hint = "Repair the repository, or give --source a copy that has no .git."
        if "safe.directory" in done.stderr:
            # We do not pass that setting ourselves: it lets the owner's git configuration run
            # programs as this user.
            trust = f"git config --global --add safe.directory {shlex.quote(str(repository))}"
            hint = f"Run rocmimg as the repository's owner or, if you trust them, run `{trust}`."
        reason = done.stderr.strip().partition("\n")[0]
        message = f"git cannot list {folder}, so its ignored files cannot be kept out: {reason}"
        raise InputError(message, hint)
    names = []
    submodules = set()
    for entry in filter(None, done.stdout.split("\0")):
        if entry.startswith("? "):  # untracked
            names.append(entry[2:])
            continue
        details, _, name = entry.partition("\t")
        names.append(name)
        if details.split()[1] == _SUBMODULE_MODE:
            submodules.add(name)
    return list(dict.fromkeys(names)), submodules  # a file in conflict is listed once for each side
