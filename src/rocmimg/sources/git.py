"""Runs git: on a repository elsewhere, to fetch one commit, and on the user's folder, to read it."""

from __future__ import annotations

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
    return process.watch(
        ["git", *settings, *arguments], on_line, silence=silence_limit(), cwd=folder, env=env
    )


@dataclass(frozen=True)
class Remote:
    """A repository at an address. Commands ask for --progress, so that a slow server is told from a dead one."""

    url: str
    progress: Progress

    def resolve(self, rev: str) -> str:
        """The full id of a branch, a tag or a shortened id."""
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
                raise InputError(
                    f"{redact(self.url)} has no branch or tag {rev!r}", "Correct `rev`."
                )
            self._start(folder)
            return self._find_in_history(folder, rev)

    def check_out(self, commit: str, submodules: bool, folder: Path) -> None:
        """Fill an empty folder with the commit's files."""
        self.progress.step(f"Fetching {without_credentials(self.url)} at {commit[:12]}")
        self._start(folder)
        if self._try(folder, "fetch", "--progress", "--depth=1", "origin", commit).status:
            self._find_in_history(folder, commit)  # some servers hand out only whole branches
        self._must(folder, "checkout", "--progress", "--detach", commit)
        if submodules:
            # Only a repository on this machine may name submodules on this machine.
            local = (
                ["-c", "protocol.file.allow=always"] if self.url.startswith(("/", "file:")) else []
            )
            update = [*local, "submodule", "update", "--progress", "--init", "--recursive"]
            if self._try(folder, *update, "--depth=1").status:
                self._must(folder, *update)
        shutil.rmtree(folder / ".git")  # it holds the address, credentials included

    def version_of(self, commit: str) -> str:
        """A version from the tag that is nearest to the commit."""
        self.progress.step(f"Reading the tags of {without_credentials(self.url)}")
        with storage.scratch() as folder:
            self._start(folder)
            self._must(folder, "fetch", "--progress", "--tags", "--filter=tree:0", "origin", commit)
            return described_version(folder, commit) or f"0+g{commit[:7]}"

    def _start(self, folder: Path) -> None:
        self._must(folder, "init", "--quiet")
        self._must(
            folder, "remote", "add", "origin", self.url
        )  # relative submodule addresses start from it

    def _find_in_history(self, folder: Path, rev: str) -> str:
        self._must(
            folder, "fetch", "--progress", "--tags", "origin", "+refs/heads/*:refs/remotes/origin/*"
        )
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
            hint = "Check the address, the network and your git credentials; --source takes a local copy."
            raise ServiceError(f"cannot fetch {redact(self.url)}:\n{done.last_words(5)}", hint)
        return done.stdout


def head(folder: Path) -> str | None:
    """The commit of a working folder, if it has one."""
    if not shutil.which("git"):
        return None
    return _git(folder, "rev-parse", "--verify", "--quiet", "HEAD").stdout.strip() or None


def described_version(folder: Path, rev: str = "HEAD") -> str | None:
    """A version from the nearest tag."""
    tags = ["--tags", "--long", "--match=v[0-9]*", "--match=[0-9]*"]
    text = _git(folder, "describe", *tags, rev).stdout if shutil.which("git") else ""
    match = re.fullmatch(
        r"v?(\d+(?:\.\d+)*(?:(?:a|b|rc)\d+)?(?:\.post\d+)?)-(\d+)-(g\w{7})\w*", text.strip()
    )
    # The distance goes in the local part, so that pins on the tagged release still match.
    return (match[1] if match[2] == "0" else f"{match[1]}+{match[2]}.{match[3]}") if match else None


def apply(patch: Path, folder: Path) -> process.Completed:
    # Inside another repository, git would skip every file and still succeed.
    return _git(
        folder, "apply", "--whitespace=nowarn", patch, GIT_CEILING_DIRECTORIES=str(folder.parent)
    )


def working_files(folder: Path, repository: Path) -> tuple[list[str], set[str]]:
    """The paths in a folder of `repository` that are tracked or not ignored, and which of them are submodules."""
    done = _git(folder, "ls-files", "-z", "-t", "--stage", "--others", "--exclude-standard")
    if done.status:
        hint = "Repair the repository, or give --source a copy that has no .git."
        if "safe.directory" in done.stderr:
            # We do not pass that setting ourselves: it lets the owner's git configuration run programs as this user.
            trust = shlex.join(
                ["git", "config", "--global", "--add", "safe.directory", str(repository)]
            )
            hint = f"Run rocmimg as the repository's owner or, if you trust them, run `{trust}`."
        reason = done.stderr.strip().partition("\n")[0]
        raise InputError(
            f"git cannot list {folder}, so its ignored files cannot be kept out: {reason}", hint
        )
    names, submodules = [], set()
    for entry in filter(None, done.stdout.split("\0")):
        if entry.startswith("? "):  # untracked
            names.append(entry[2:])
            continue
        details, _, name = entry.partition("\t")
        names.append(name)
        if details.split()[1] == _SUBMODULE_MODE:
            submodules.add(name)
    return list(dict.fromkeys(names)), submodules  # a file in conflict is listed once for each side
