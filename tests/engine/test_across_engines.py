"""What one engine wrote holds on the others."""

import json
import os
from pathlib import Path

from tests.support.containers import new_tag
from tests.support.engines import TINY_FLAGS, EngineUser
from tests.support.packages import project_files, write_files

SCRIPT = Path(__file__).parents[2] / ".github/images-since.sh"


def test_lock_on_a_local_base_holds_in_both_docker_stores_and_podman(tmp_path, index):
    first, *others = (
        EngineUser(name, tmp_path) for name in ("docker", "docker-containerd", "podman")
    )
    base = first.import_tiny_base(new_tag())
    project = write_files(tmp_path / "app", project_files("app"))
    flags = [project, "--arch=gfx942", f"--base={base}"]
    lock = project / "app-gfx942.lock"
    first.rocmimg("lock", *flags)
    first.call("save", "--output=base.tar", base)
    for other in others:
        other.call("load", "--input=base.tar")
        assert "out of date" not in other.rocmimg("plan", *flags, "--locked").err

    as_release_0_1_0_wrote_it = json.loads(lock.read_text())
    del as_release_0_1_0_wrote_it["base"]["content"]
    lock.write_text(json.dumps(as_release_0_1_0_wrote_it))
    assert "out of date" not in first.rocmimg("plan", *flags, "--locked").err

    first.rocmimg("lock", *flags, "--upgrade")
    first.import_tiny_base(base)
    assert "made for another base" in first.rocmimg("plan", *flags, "--locked", status=3).err


def labelled(path):
    return "security.selinux" in os.listxattr(path, follow_symlinks=False)


def test_podman_under_selinux_gets_a_labelled_context_and_the_project_is_left_alone(
    tmp_path, index
):
    """The labels are real. No policy is loaded to enforce them."""
    podman = EngineUser("podman", tmp_path)
    disk = write_files(tmp_path / "disk", {"data": ""})
    project = write_files(tmp_path / "app", project_files("app"))
    (project / "link").symlink_to(disk)
    host = write_files(tmp_path / "host", {"sys/fs/selinux/enforce": "1"})
    flags = [project, *TINY_FLAGS, f"--base={podman.import_tiny_base(new_tag())}", "--debug"]
    assert (
        "label=disable"
        not in podman.rocmimg("build", *flags, "-t", new_tag(), ROCMIMG_HOST_ROOT=host).err
    )
    podman.rocmimg("render", *flags, "-o", tmp_path / "rendered", ROCMIMG_HOST_ROOT=host)
    for context in (tmp_path / "rendered", *tmp_path.glob("cache/*/contexts/*-image")):
        assert [path.name for path in context.rglob("*") if not labelled(path)] == ["Dockerfile"]
        assert b":container_file_t:" in os.getxattr(context / "installer/uv", "security.selinux")
    assert not any(map(labelled, [project, *project.rglob("*"), disk, disk / "data"]))


def test_workflow_removes_only_the_images_that_a_job_brought(tmp_path):
    """Other tests use the engine meanwhile, so the script's `docker` lists only this one's."""
    docker = EngineUser("docker-containerd", tmp_path)
    mark = f"job={os.urandom(4).hex()}"
    real = docker.execute("sh", "-c", "command -v docker").out.strip()
    narrowed = f'#!/bin/sh\n[ "$2" = ls ] && set -- "$@" --filter=label={mark}\nexec {real} "$@"\n'
    (write_files(tmp_path, {"bin/docker": narrowed}) / "bin/docker").chmod(0o755)

    def script(action):
        docker.execute(SCRIPT, action, "noted", PATH=f"{tmp_path}/bin:{os.environ['PATH']}")

    def make(*tags):
        write_files(
            tmp_path,
            {"context/Dockerfile": f"FROM scratch\nLABEL {mark} own={os.urandom(4).hex()}"},
        )
        docker.call("build", *(f"--tag={tag}" for tag in tags), "context")

    def present():
        return docker.call(
            "image", "ls", "--all", f"--filter=label={mark}", "--format={{.Repository}}:{{.Tag}}"
        ).split()

    make(earlier := new_tag())
    script("remove")  # the job failed before it noted anything
    script("note")
    make(new_tag(), new_tag())
    make()
    assert len(present()) == 4
    script("remove")
    assert present() == [earlier]
