"""Git repositories on this machine."""

import subprocess

from tests.support.packages import write_files


def git(folder, *arguments):
    settings = [
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "protocol.file.allow=always",
    ]
    done = subprocess.run(
        ["git", *settings, *map(str, arguments)],
        cwd=folder,
        check=True,
        capture_output=True,
        text=True,
    )
    return done.stdout.strip()


def commit(folder, files):
    """Write the files into a repository, new or old, and return the commit."""
    write_files(folder, files)
    git(folder, "init", "-qb", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Change")
    return git(folder, "rev-parse", "HEAD")
