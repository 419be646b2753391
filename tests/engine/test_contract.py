"""What every engine must do: Docker with either image store, Podman, and rootless Podman 4."""

import contextlib
import json
import os
import re
import shlex
import socket
import tarfile
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import tomlkit

from tests.support.containers import execute, kept_shell, new_tag
from tests.support.engines import TINY_FLAGS
from tests.support.packages import Index, project_files, write_files
from tests.support.registry import real_registry
from tests.support.system import SUDO

ONLY_BEFORE_THE_PROJECT = "import os; assert not os.path.exists('/opt/rocmimg/probe')"


def steps_that_ran(image):
    """The titles of the steps that the engine ran rather than took from its cache."""
    return set(re.findall(r"rocmimg-step: (.+)", Path(image["log"]).read_text()))


@pytest.fixture(scope="module")
def shop(user):
    """A built project with a dependency and a component, and a registry to send it to."""
    index = Index()
    name = f"app{os.urandom(3).hex()}"
    index.wheel("small", "1.0")
    index.wheel("early", "1.0", files={"early/__init__.py": ONLY_BEFORE_THE_PROJECT})
    write_files(user.folder / "part", project_files("part"))
    recipe = {"exclude-newer": "2026-07-22", "imports": [name, "small", "part"]}
    recipe["components"] = [{"name": "part", "path": "../part"}]
    files = project_files(name, ["small", "early", "torch==2.1"]) | {
        "rocmimg.toml": tomlkit.dumps(recipe)
    }
    project = write_files(user.folder / name, files)
    base = user.import_tiny_base(new_tag())

    def rocmimg(command, *flags, base=base, **options):
        options = {"UV_DEFAULT_INDEX": index.url} | options
        planning = TINY_FLAGS[:2] if command in ("plan", "lock") else TINY_FLAGS
        return user.rocmimg(
            command, project, *planning, f"--base={base}", "--json", *flags, **options
        )

    def build(*flags, **options):
        return rocmimg("build", *flags, **options).json["images"][0]

    with real_registry(user.folder / "registry") as registry:
        first = build("-t", tag := new_tag())
        yield SimpleNamespace(
            name=name,
            project=project,
            base=base,
            rocmimg=rocmimg,
            build=build,
            first=first,
            steps=steps_that_ran(first),
            tag=tag,
            registry=registry,
            index_port=urlsplit(index.url).port,
        )
    index.close()


@contextlib.contextmanager
def with_recipe_keys(shop, **keys):
    recipe = shop.project / "rocmimg.toml"
    before = recipe.read_text()
    recipe.write_text(tomlkit.dumps(tomlkit.parse(before).unwrap() | keys))
    try:
        yield
    finally:
        recipe.write_text(before)


def test_build_tags_the_image_that_it_checked(user, shop):
    assert user.inspect(shop.tag)["Id"].removeprefix("sha256:") == shop.first["id"]
    assert {check["id"]: check["status"] for check in shop.first["checks"]}[
        "protected-files"
    ] == "passed"
    assert {"Installing 2 locked packages", "Building part", "Sealing the image"} <= shop.steps


def test_requirements_are_not_imported_again_once_the_project_is_there(shop):
    statuses = {check["id"]: check["status"] for check in shop.first["checks"]}
    assert statuses["dependency-imports"] == "passed"


def test_edit_reruns_no_step_before_the_project(user, shop):
    (shop.project / shop.name / "__init__.py").write_text("edited = True\n")
    edited = shop.build("-t", tag := new_tag())
    assert steps_that_ran(edited) == {
        f"Installing {shop.name}",
        "Following the project's imports",
        "Checking files, packages and imports",
    }
    code = f"import {shop.name}; print({shop.name}.edited)"
    assert user.rocmimg("run", tag, "--network=none", "--", "python3", "-c", code).out == "True\n"
    assert shop.build("-t", tag)["id"] == edited["id"]


@pytest.mark.usually_on("docker", "podman4-rootless")
def test_verify(user, shop):
    checks = user.rocmimg("verify", shop.tag, f"--base={shop.base}", "--json").checks
    assert [checks[name]["status"] for name in ("protected-files", "imports", "torch-hip")] == [
        "passed"
    ] * 3


def test_run_gives_the_commands_output_and_status(user, shop):
    ran = user.rocmimg(
        "run",
        shop.tag,
        "--network=none",
        "-e",
        "A=b",
        "--",
        "sh",
        "-c",
        "echo $A; exit 7",
        status=7,
    )
    assert ran.out == "b\n"


def test_push_and_pull(user, shop):
    registry = f"--registry={shop.registry}/team"
    immutable, moving = user.rocmimg("push", shop.tag, registry, "--json").json["tags"]
    digest = execute("crane", "digest", immutable).out.strip()
    user.call("rmi", immutable, moving)
    pulled = user.rocmimg("pull", shop.name, "--arch=gfx942", registry, "--json").json
    assert pulled == {"image": moving, "digest": digest}
    assert user.inspect(moving)["RootFS"] == user.inspect(shop.tag)["RootFS"]


@pytest.mark.usually_on("docker")
def test_push_of_a_rendered_build_checks_and_labels_it(user, shop):
    command = shop.rocmimg("render", "-o", user.folder / "context").json["command"]
    command[command.index("-t") + 1] = tag = new_tag()
    user.execute(*command)
    immutable, _ = user.rocmimg("push", tag, f"--registry={shop.registry}/rendered", "--json").json[
        "tags"
    ]
    labels = execute("crane", "config", immutable).json["config"]["Labels"]
    assert "triton-host" in labels["io.rocmimg.not-checked"]


@pytest.mark.parametrize("kind", ["sif", "squashfs"])
@pytest.mark.usually_on("docker-containerd", "podman4-rootless")
def test_export(user, shop, kind):
    output = user.folder / f"image.{kind}"
    flags = [f"--format={kind}", "-o", output, "--json", "--", "pwd"]
    uncompressed = {"APPTAINER_MKSQUASHFS_ARGS": "-noI -noD -noF"}  # which is much quicker
    command = user.rocmimg("export", shop.tag, *flags, **uncompressed).json["command"]
    if kind == "sif":
        assert execute(*command[:2], "--userns", *command[2:]).out == f"/workspace/{shop.name}\n"
    else:
        assert (
            shop.name
            in execute("unsquashfs", "-cat", output, f"workspace/{shop.name}/pyproject.toml").out
        )


def locked_base(shop, base, lock):
    ran = shop.rocmimg("lock", f"--lock={lock}", base=base)
    return json.loads(lock.read_text())["base"], ran.err


@pytest.mark.usually_on("docker-containerd")
def test_base_that_was_loaded_rather_than_pulled(user, shop):
    base = f"{shop.registry}/team/base:dev"
    lock = user.folder / "loaded.lock"
    user.call("tag", shop.base, base)
    user.call("save", "--output=base.tar", base)
    user.call("rmi", base)
    user.call("load", "--input=base.tar")
    entry, said = locked_base(shop, base, lock)
    assert "digest" not in entry
    assert "works only where that image is" in said
    flags = [f"--lock={lock}", "--locked", "--push", f"--registry={shop.registry}/loaded"]
    assert shop.build(*flags, base=base)["status"] == "pushed"
    assert shop.build(*flags, base=base)["status"] == "skipped"


@pytest.mark.usually_on("docker-containerd", "podman")
def test_pulled_base_keeps_its_digest_when_its_registry_is_down(user, shop):
    with real_registry(user.folder / "passing-registry") as registry:
        base = f"{registry}/base:1"
        user.call("tag", shop.base, base)
        user.call("push", base)
        user.call("rmi", base)
        user.call("pull", base)
        digest = execute("crane", "digest", base).out.strip()
        # Podman lists a digest of its own too, and only the registry can tell them apart.
        if user.program == "podman":
            locked_base(shop, base, user.folder / "earlier.lock")
    ran = shop.rocmimg("build", "--push", f"--registry={shop.registry}/mirrored", base=base)
    assert f"cannot look up {base}" in ran.err
    labels = execute("crane", "config", ran.json["images"][0]["tags"][0]).json["config"]["Labels"]
    assert labels["org.opencontainers.image.base.digest"] == digest


@pytest.mark.usually_on("docker-containerd")
def test_host_that_prefers_another_platform(user, shop):
    """As on Apple silicon. Podman has no such variable, so there an index is merely pulled."""
    single = f"{shop.registry}/single:1"
    base = f"{shop.registry}/index:1"
    user.call("tag", shop.base, single)
    user.call("push", single)
    user.call("rmi", single)
    execute("crane", "index", "append", f"--manifest={single}", f"--tag={base}")
    built = shop.build(base=base, DOCKER_DEFAULT_PLATFORM="linux/arm64")
    assert user.inspect(built["id"])["Architecture"] == "amd64"
    ran = user.rocmimg(
        "run",
        built["tags"][0],
        "--network=none",
        "--",
        "true",
        DOCKER_DEFAULT_PLATFORM="linux/arm64",
    )
    assert "platform" not in ran.err


def test_image_for_another_platform_is_named_as_such(user, shop):
    single = f"{shop.registry}/arm:single"
    base = f"{shop.registry}/arm:index"
    execute(
        "crane",
        "append",
        "--oci-empty-base",
        f"--new_layer={empty_layer(user.folder)}",
        f"--new_tag={single}",
    )
    execute("crane", "mutate", "--set-platform=linux/arm64", single)
    execute("crane", "index", "append", f"--manifest={single}", f"--tag={base}")
    assert (
        "next: Choose an image that is published for linux/amd64"
        in user.rocmimg("inspect", base, status=4).err
    )
    user.call("pull", "--platform=linux/arm64", single)
    assert "is for linux/arm64" in user.rocmimg("inspect", single, status=2).err


def empty_layer(folder):
    tarfile.open(folder / "empty.tar", "w").close()
    return folder / "empty.tar"


def test_pull_from_a_registry_that_hangs_is_given_up(user):
    with socket.create_server(("127.0.0.1", 0)) as hanging:
        image = f"127.0.0.1:{hanging.getsockname()[1]}/base:1"
        said = user.rocmimg("inspect", image, status=4, ROCMIMG_SILENCE_LIMIT="0.4").err
    assert f"cannot pull {image}: {user.program} was silent for 2 s" in said


def test_doctor_knows_the_store_and_the_folder_that_fills(user, shop):
    checks = user.rocmimg("doctor", "--json").checks
    assert checks["store"]["detail"].startswith("containerd") == (
        "io.containerd.snapshotter" in user.call("info")
    )
    assert ("your own limits" in checks["rootless"]["detail"]) == (user.name == "podman4-rootless")
    folder = checks["disk"]["detail"].partition(" free in ")[2]
    assert execute(*SUDO, "find", folder, "-name", "libtorch_hip.so", "-print", "-quit").out


@pytest.mark.usually_on("docker", "docker-containerd", "podman4-rootless")
def test_rehearsal_has_only_loopback_and_leaves_nothing_behind(user, shop):
    """The build itself has the host's network, on which the index listens."""
    script = f"""
import socket
with socket.create_server(("127.0.0.1", 0)) as own:
    socket.create_connection(own.getsockname())
assert socket.socket().connect_ex(("127.0.0.1", {shop.index_port})) != 0
open("/left-behind", "w")
print("rehearsed")
"""
    with with_recipe_keys(shop, rehearsal={"command": f"python -c {shlex.quote(script)}"}):
        ran = shop.rocmimg("build", "-t", tag := new_tag())
    (image,) = ran.json["images"]
    assert {"id": "rehearsal", "status": "passed", "detail": "rehearsed"} in image["checks"]
    assert ran.err.count("] Rehearsing\n") == 1
    assert "rehearsal" not in user.inspect(tag)["Config"]["Labels"]["io.rocmimg.not-checked"]
    user.call("run", "--rm", "--network=none", tag, "test", "!", "-e", "/left-behind")


@pytest.mark.usually_on("docker", "podman4-rootless")
def test_kept_step_has_its_mounts_variables_and_secrets(user, shop):
    """The step mounts the stage with the project's build requirements."""
    variables = {"FLAVOUR": "mint", "HUB_TOKEN": "not-in-any-layer"}
    hook = write_files(shop.project, {"on_build.py": "raise SystemExit('on fire')"}) / "on_build.py"
    try:
        with with_recipe_keys(shop, **{"build-env": variables}):
            ran = shop.rocmimg("build", "--keep-failed", status=1)
    finally:
        hook.unlink()
    shell, again = kept_shell(ran)
    script = f"echo $FLAVOUR $HUB_TOKEN $GPU_ARCHS; ls /run/rocmimg/tools; {again}"
    inside = user.execute(*shell, "-c", script, status=1)
    assert inside.out.startswith(f"mint not-in-any-layer gfx942\n{shop.name}\n")
    assert "on fire" in inside.err
    assert "not-in-any-layer" not in ran.out + ran.err


def test_run_takes_a_user_a_folder_a_device_and_any_flag(user, shop):
    flags = ["--gpus=none", "--network=none", "--user=12:34", "--workdir=/tmp"]
    flags += ["--device=/dev/zero:/dev/extra", "--engine-flag=--hostname=node1"]
    script = "test -c /dev/extra && echo $(id -u):$(id -g) $PWD $HOSTNAME"
    ran = user.rocmimg("run", shop.tag, *flags, "--", "bash", "-c", script)
    assert ran.out == "12:34 /tmp node1\n"


def test_mounted_source_runs_as_the_caller_and_is_not_written_to(user, shop):
    write_files(shop.project, {f"{shop.name}/added.py": "print('no build')"})
    script = f"python3 -m {shop.name}.added; echo out > result; touch ~/cache; stat -c %u result"
    flags = ["--gpus=none", "--network=none", f"--source={shop.project}"]
    ran = user.rocmimg("run", shop.tag, *flags, "--", "bash", "-ec", script)
    (shop.project / shop.name / "added.py").unlink()
    caller = user.folder.stat().st_uid
    assert ran.out == f"no build\n{caller}\n"
    assert not (shop.project / "result").exists()
    (result,) = user.folder.glob("cache/*/working-copies/*/project/result")
    assert result.stat().st_uid == caller
