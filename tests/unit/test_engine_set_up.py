"""Image stores, rootless engines and SELinux, where the contract suite cannot reach."""

import errno
import os
import resource

import pytest

from rocmimg.engine import EngineFacts, docker
from rocmimg.engine.podman import Podman
from rocmimg.errors import ServiceError
from rocmimg.launch.devices import launch_warnings
from rocmimg.launch.doctor import examine_set_up
from rocmimg.launch.host import Host
from rocmimg.launch.run import RunOptions, run_arguments
from rocmimg.recipe.model import Run
from tests.support.hosts import gpu_host
from tests.support.listening import Listener
from tests.support.packages import write_files

CONTAINERD_STORE = {
    "Driver": "overlayfs",
    "DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]],
}
ROOTLESS_DOCKER = EngineFacts("docker", rootless=True, limits_cpus=False)
CONFINING = EngineFacts("podman", selinux=True)


@pytest.fixture
def docker_facts(tmp_path, monkeypatch):
    """A Docker whose data root was moved, beside a system containerd."""
    settings = f'root = "{tmp_path}/containerd"\n'
    write_files(tmp_path, {"moved/file": "", "containerd/file": "", "config.toml": settings})
    monkeypatch.setattr(docker, "CONTAINERD_SETTINGS", tmp_path / "config.toml")

    def read(endpoint="unix:///run/docker.sock", **info):
        return docker.facts_from(
            {"DockerRootDir": str(tmp_path / "moved"), "Driver": "overlay2", **info}, endpoint
        )

    return read


def test_folder_that_fills(docker_facts, tmp_path):
    system = {"Containerd": {"Address": "/run/containerd/containerd.sock"}}
    dockers_own = {"Containerd": {"Address": "/var/run/docker/containerd/containerd.sock"}}
    assert docker_facts(**system).folder == tmp_path / "moved"
    assert docker_facts(**system, **CONTAINERD_STORE).folder == tmp_path / "containerd"
    assert docker_facts(**dockers_own, **CONTAINERD_STORE).folder == tmp_path / "moved"
    assert docker_facts("ssh://builder").folder is None
    assert docker_facts(OperatingSystem="Docker Desktop").folder is None


def test_rootless_docker_is_known_by_its_own_word(docker_facts):
    assert docker_facts(SecurityOptions=["name=seccomp,profile=builtin", "name=rootless"]).rootless
    assert not docker_facts(
        "unix:///run/user/1000/forwarded.sock", SecurityOptions=["name=selinux"]
    ).rootless


def launch(root, engine, **run):
    host = Host(root, {})
    flags, _ = run_arguments(engine, "image", [], Run.model_validate(run), RunOptions(), host)
    return flags, launch_warnings(host, engine, flags)


def test_rootless_docker_gets_no_more_than_it_may_set(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 4096))
    quota = {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "200000 100000\n"}
    root = gpu_host(tmp_path, files={"proc/self/status": "CapBnd:\t000001ffffffffff\n", **quota})
    flags, (warning,) = launch(root, ROOTLESS_DOCKER, ulimits={"memlock": -1})
    assert {"--ulimit=nofile=4096:4096", "--ulimit=memlock=4096:4096", "--env=MAX_JOBS=2"} <= set(
        flags
    )
    assert [flag for flag in flags if flag.startswith(("--group-add", "--cpus"))] == []
    assert "setfacl" in warning
    diagnosis = {entry.id: entry for entry in examine_set_up(ROOTLESS_DOCKER, Host(root, {}))}[
        "rootless"
    ]
    assert diagnosis.status == "warning"
    assert "4096 open files" in diagnosis.detail
    for device in (root / "dev/kfd", *root.glob("dev/dri/*")):
        device.chmod(0o666)
    assert launch(root, ROOTLESS_DOCKER)[1] == []


@pytest.mark.parametrize(("runtime", "warnings"), [("crun", 0), ("runc", 1)])
def test_rootless_podman_keeps_groups_only_with_crun(tmp_path, runtime, warnings):
    flags, said = launch(gpu_host(tmp_path), EngineFacts("podman", rootless=True, runtime=runtime))
    assert "--group-add=keep-groups" in flags
    assert len(said) == warnings


@pytest.fixture
def enforcing(tmp_path, monkeypatch):
    settings = {
        "sys/fs/selinux/enforce": "1",
        "sys/fs/selinux/booleans/container_use_devices": "0 0",
    }
    monkeypatch.setenv(
        "ROCMIMG_HOST_ROOT", str(root := gpu_host(tmp_path / "host", files=settings))
    )
    return root


def test_run_never_loses_confinement_in_silence(enforcing):
    (warning,) = launch(enforcing, CONFINING)[1]
    assert "without SELinux confinement" in warning
    assert launch(enforcing, EngineFacts("docker", selinux=False))[1] == []


def test_confined_run_and_doctor_name_the_boolean(enforcing):
    def diagnosis():
        return {entry.id: entry for entry in examine_set_up(CONFINING, Host())}["selinux"]

    flags, (warning,) = launch(enforcing, CONFINING, **{"shm-size": "1g"})
    assert "label=disable" not in " ".join(flags)
    assert "setsebool -P container_use_devices" in warning
    assert "setsebool" in diagnosis().fix
    write_files(enforcing, {"sys/fs/selinux/booleans/container_use_devices": "1 1"})
    assert launch(enforcing, CONFINING, **{"shm-size": "1g"})[1] == []
    assert diagnosis().status == "passed"


def test_context_that_cannot_be_labelled_is_built_unconfined_with_a_warning(
    enforcing, tmp_path, monkeypatch
):
    def unsupported(path, *_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported", str(path))

    monkeypatch.setattr(os, "setxattr", unsupported)
    heard = Listener()
    assert Podman("podman", "5").prepare_context([tmp_path], heard) == [
        "--security-opt=label=disable"
    ]
    assert "without SELinux confinement" in heard.warnings[0]
    write_files(enforcing, {"sys/fs/selinux/enforce": "0"})
    assert Podman("podman", "5").prepare_context([tmp_path], heard) == []


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (
            126,
            "Error: runc: error setting rlimit type 6: operation not permitted: "
            "OCI permission denied",
        ),
        (
            127,
            "docker: Error response from daemon: failed to create task for container: "
            "failed to start shim",
        ),
    ],
)
def test_broken_runtime_is_not_blamed_on_the_image(tmp_path, status, words):
    program = (
        write_files(tmp_path, {"engine": f"#!/bin/sh\necho '{words}' >&2; exit {status}\n"})
        / "engine"
    )
    program.chmod(0o755)
    with pytest.raises(ServiceError, match="cannot run a container"):
        Podman(str(program), "5").run("image", ["sh"])
