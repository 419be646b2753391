"""Fetches one commit of a repository."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from pathlib import Path

from rocmimg import process, storage
from rocmimg.errors import InputError, ServiceError
from rocmimg.secrets import redact

#: A hook or a CI job may have pointed these at another repository.
_NOT_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_CEILING_DIRECTORIES")
_SUBMODULE_MODE = "160000"


def _git(folder: Path, *arguments: str | Path, **variables: str) -> process.Completed:
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    env |= {"GIT_TERMINAL_PROMPT": "0", **variables}
    return process.run(["git", "-c", "core.autocrlf=false", *arguments], cwd=folder, env=env)


def _must(done: process.Completed, url: str) -> str:
    if done.status:
        hint = "Check the address, the network and your git credentials; --source takes a local copy."
        raise ServiceError(f"cannot fetch {redact(url)}:\n{done.last_words(5)}", hint)
    return done.stdout


def _find_in_history(folder: Path, url: str, rev: str) -> str:
    _must(_git(folder, "fetch", "--quiet", "--tags", url, "+refs/heads/*:refs/remotes/origin/*"), url)
    found = _git(folder, "rev-parse", "--verify", "--quiet", f"{rev}^{{commit}}")
    if found.status:
        raise InputError(f"{redact(url)} has no commit {rev}", "Correct `rev`.")
    return found.stdout.strip()


def resolve(url: str, rev: str) -> str:
    """The full id of a branch, a tag or a shortened id."""
    if re.fullmatch(r"[0-9a-fA-F]{40}", rev):
        return rev.lower()
    with storage.scratch() as folder:
        listing = _must(_git(folder, "ls-remote", url, rev, f"{rev}^{{}}"), url)
        refs = {name: commit for commit, name in map(str.split, listing.splitlines())}
        for name in (f"refs/tags/{rev}^{{}}", f"refs/tags/{rev}", f"refs/heads/{rev}", rev):
            if name in refs:
                return refs[name]
        if not re.fullmatch(r"[0-9a-fA-F]{7,39}", rev):
            raise InputError(f"{redact(url)} has no branch or tag {rev!r}", "Correct `rev`.")
        _must(_git(folder, "init", "--quiet"), url)
        return _find_in_history(folder, url, rev)


def check_out(url: str, commit: str, submodules: bool, folder: Path) -> None:
    _must(_git(folder, "init", "--quiet"), url)
    _must(_git(folder, "remote", "add", "origin", url), url)  # relative submodule addresses start from it
    if _git(folder, "fetch", "--quiet", "--depth=1", "origin", commit).status:
        _find_in_history(folder, url, commit)  # some servers hand out only whole branches
    _must(_git(folder, "checkout", "--quiet", "--detach", commit), url)
    if submodules:
        # Only a repository on this machine may name submodules on this machine.
        local = ["-c", "protocol.file.allow=always"] if url.startswith(("/", "file:")) else []
        update = [*local, "submodule", "update", "--init", "--recursive"]
        if _git(folder, *update, "--depth=1").status:
            _must(_git(folder, *update), url)
    shutil.rmtree(folder / ".git")  # it holds the address, credentials included


def head(folder: Path) -> str | None:
    """The commit of a working folder, if it has one."""
    return (
        _git(folder, "rev-parse", "--verify", "--quiet", "HEAD").stdout.strip() or None if shutil.which("git") else None
    )


def described_version(folder: Path, rev: str = "HEAD") -> str | None:
    """A version from the nearest tag."""
    tags = ["--tags", "--long", "--match=v[0-9]*", "--match=[0-9]*"]
    text = _git(folder, "describe", *tags, rev).stdout if shutil.which("git") else ""
    match = re.fullmatch(r"v?(\d+(?:\.\d+)*(?:(?:a|b|rc)\d+)?(?:\.post\d+)?)-(\d+)-(g\w{7})\w*", text.strip())
    # The distance goes in the local part, so that pins on the tagged release still match.
    return (match[1] if match[2] == "0" else f"{match[1]}+{match[2]}.{match[3]}") if match else None


def version_of_commit(url: str, commit: str) -> str:
    with storage.scratch() as folder:
        _must(_git(folder, "init", "--quiet"), url)
        _must(_git(folder, "remote", "add", "origin", url), url)
        _must(_git(folder, "fetch", "--quiet", "--tags", "--filter=tree:0", "origin", commit), url)
        return described_version(folder, commit) or f"0+g{commit[:7]}"


def apply(patch: Path, folder: Path) -> process.Completed:
    # Inside another repository, git would skip every file and still succeed.
    return _git(folder, "apply", "--whitespace=nowarn", patch, GIT_CEILING_DIRECTORIES=str(folder.parent))


def working_files(folder: Path, repository: Path) -> tuple[list[str], set[str]]:
    """The paths in a folder of `repository` that are tracked or not ignored, and which of them are submodules."""
    done = _git(folder, "ls-files", "-z", "-t", "--stage", "--others", "--exclude-standard")
    if done.status:
        hint = "Repair the repository, or give --source a copy that has no .git."
        if "safe.directory" in done.stderr:
            # We do not pass that setting ourselves: it lets the owner's git configuration run programs as this user.
            trust = shlex.join(["git", "config", "--global", "--add", "safe.directory", str(repository)])
            hint = f"Run rocmimg as the repository's owner or, if you trust them, run `{trust}`."
        reason = done.stderr.strip().partition("\n")[0]
        raise InputError(f"git cannot list {folder}, so its ignored files cannot be kept out: {reason}", hint)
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
