"""From `make images` to a running container, through a real registry."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest
import tomlkit
import yaml

from rocmimg.engine import find_engine
from rocmimg.errors import InputError
from rocmimg.inspection.reports import read_image_report
from tests.standin.images import tag
from tests.support.containers import (
    STACK_CHECKS,
    derive,
    docker,
    execute,
    inspect,
    only,
    rocmimg,
    shell,
    tags,
)
from tests.support.hosts import gpu_host
from tests.support.packages import Index, write_files
from tests.support.registry import PASSWORD, auth_entry, real_registry

ROOT = Path(__file__).parents[2]
OPTIONAL_CHECKS = [
    f"--skip-check={check}"
    for check in STACK_CHECKS
    if check not in ("torch-hip", "triton-compile")
]


def logged_in(folder, host):
    """An environment whose Docker settings hold the login, and still find buildx."""
    write_files(folder, {"config.json": json.dumps(auth_entry(host))})
    plugins = Path(os.environ.get("DOCKER_CONFIG", Path.home() / ".docker"), "cli-plugins")
    if plugins.exists():
        (folder / "cli-plugins").symlink_to(plugins)
    return os.environ | {"DOCKER_CONFIG": str(folder)}


def test_make_images_publishes_skips_pulls_verifies_and_runs(app, index, tmp_path):
    index.wheel("small", "1.0")
    with real_registry(tmp_path / "registry", login=True) as host:
        env, registry, base = logged_in(tmp_path / "docker", host), f"{host}/team", f"{host}/base:1"
        docker("tag", tag("wheels"), base)
        docker("push", base, env=env)
        smoke = {"command": "python -c 'import small; print(\"smoked\")'", "gpus": 0}
        recipe = {
            "base": {"gfx942": base, "gfx950": base},
            "exclude-newer": "2026-07-22",
            "smoke": smoke,
        }
        one, two = (
            app("small", name=name, recipe=recipe | {"imports": [name]}).folder
            for name in ("one", "two")
        )
        broken = app("vllm", name="broken", recipe=recipe).folder

        def make_images(*stacks, status=0, **variables):
            settings = [
                f"STACKS={' '.join(map(str, stacks))}",
                "ARCHS=gfx942 gfx950",
                f"REGISTRY={registry}",
                "PUSH=1",
            ]
            settings += [
                f"ROCMIMG={sys.executable} -m rocmimg",
                f"FLAGS=--network=host {' '.join(OPTIONAL_CHECKS)}",
            ]
            table = execute(
                "make", "-s", "images", *settings, cwd=ROOT, env=env | variables, status=status
            ).out
            return [line.split()[:3] for line in table.splitlines() if " gfx9" in line]

        rows = [[name, arch] for name in ("broken", "one", "two") for arch in ("gfx942", "gfx950")]
        results = ["failed"] * 2 + ["pushed"] * 4
        assert make_images(broken, one, two, status=2) == [
            [*row, result] for row, result in zip(rows, results, strict=True)
        ]
        labels = inspect("localhost/rocmimg/one:gfx942")["Config"]["Labels"]
        assert (
            labels["org.opencontainers.image.base.digest"]
            == execute("crane", "digest", base, env=env).out.strip()
        )
        layers = [
            inspect(f"localhost/rocmimg/one:{arch}")["RootFS"]["Layers"]
            for arch in ("gfx942", "gfx950")
        ]
        shared = len(inspect(base)["RootFS"]["Layers"]) + 2  # the dependencies and the seal
        assert layers[0][:shared] == layers[1][:shared]

        docker(
            "rmi",
            *(
                name
                for name in tags()
                if name.startswith((host, "localhost/rocmimg/one", "localhost/rocmimg/two"))
            ),
        )
        log = tmp_path / "registry/log"
        log.write_text("")
        assert make_images(one, two, ROCMIMG_CACHE_DIR=str(tmp_path / "new")) == [
            [*row, "skipped"] for row in rows[2:]
        ]
        assert "/blobs/" not in log.read_text()
        assert not [name for name in tags() if name.startswith(host)]

        listed = rocmimg("tags", "one", "--registry", registry, "--json", env=env).json["tags"]
        assert [entry["tag"] for entry in listed] == sorted(
            execute("crane", "ls", f"{registry}/one", env=env).out.split()
        )
        manifest = json.loads(execute("crane", "manifest", f"{registry}/one:gfx942", env=env).out)
        assert (listed[0]["arch"], listed[0]["size"]) == (
            "gfx942",
            sum(layer["size"] for layer in manifest["layers"]),
        )
        assert (listed[0]["versions"]["torch"], "triton-host" in listed[0]["not_checked"]) == (
            "2.13.0+rocm7.2",
            True,
        )
        assert not any(layer["digest"] in log.read_text() for layer in manifest["layers"])
        assert "docker login" in rocmimg("tags", "one", "--registry", registry, status=4).err

        node = env | {
            "ROCMIMG_HOST_ROOT": str(gpu_host(tmp_path / "node", [90500])),
            "ROCMIMG_REGISTRY": registry,
        }
        pulled = rocmimg("pull", "one", "--json", env=node).json
        image = f"{registry}/one:gfx950"
        assert pulled == {
            "image": image,
            "digest": execute("crane", "digest", image, env=env).out.strip(),
        }
        assert (
            rocmimg("verify", image, "--json", *only("gfx-code", "protected-files"))
            .checks["gfx-code"]["detail"]
            .startswith("gfx950")
        )
        assert (
            rocmimg("run", "two", "--arch=gfx942", "--registry", registry, "--smoke", env=env).out
            == "smoked\n"
        )
        assert (
            "built for gfx942, not gfx950"
            in rocmimg("run", f"{registry}/two:gfx942", env=node, status=3).err
        )
        assert (
            "It has gfx942, gfx950"
            in rocmimg("pull", "one", "--arch=gfx90a", env=node, status=2).err
        )
        job = yaml.safe_load(
            rocmimg("export", "one", "--format=kubernetes", "--smoke", env=node).out
        )
        assert (
            job["spec"]["template"]["spec"]["containers"][0]["image"]
            == f"{registry}/one@{pulled['digest']}"
        )

        # An image made on top of ours inherits its report, so it is checked afresh.
        harmed = derive(image, "RUN echo >> /opt/venv/lib/python3.12/site-packages/torch/hub.py")
        assert "protected-files" in rocmimg("push", harmed, env=node, status=1).err

        # With neither a date nor a lock nothing is skipped, and an edit makes a new immutable tag.
        flags = ["--arch=gfx942", "--network=host", "--push", "--json", *OPTIONAL_CHECKS]
        undated = [
            rocmimg("build", one, *flags, "--no-exclude-newer", env=node).json["images"][0]
            for _ in range(2)
        ]
        assert [entry["status"] for entry in undated] == ["pushed", "pushed"]
        assert (
            undated[0]["tags"]
            == undated[1]["tags"]
            != [f"{registry}/one:{listed[1]['tag']}", f"{registry}/one:gfx942"]
        )
        assert rocmimg("build", one, *flags, env=node).json["images"][0]["status"] == "skipped"
        assert (
            execute("crane", "digest", f"{registry}/one:gfx942", env=env).out.strip()
            == listed[0]["digest"]
        )

        rocmimg(
            "build", one, *flags, "--registry", registry, "-t", f"{registry}/one:mine", env=node
        )
        assert "mine" in execute("crane", "ls", f"{registry}/one", env=env).out.split()


def test_podman_builds_on_a_base_by_digest_and_publishes_with_its_own_login(app, tmp_path):
    with real_registry(tmp_path / "registry", login=True) as host:
        write_files(tmp_path, {"auth.json": json.dumps(auth_entry(host))})
        env = os.environ | {
            "REGISTRY_AUTH_FILE": str(tmp_path / "auth.json"),
            "ROCMIMG_REGISTRY": f"{host}/team",
        }
        env |= {"ROCMIMG_ENGINE": "podman"}
        base, image = f"{host}/base:1", f"{host}/team/app:gfx942"
        quickly = ["--tls-verify=false", "--compression-level=1"]
        docker(
            "push",
            *quickly,
            f"--digestfile={tmp_path}/digest",
            tag("wheels"),
            base,
            engine="podman",
            env=env,
        )

        app(base=base, recipe={"imports": ["app"]}).build(
            "--push", *OPTIONAL_CHECKS, every_check=True, env=env
        )
        built = inspect(image, "podman")
        assert (
            built["Labels"]["org.opencontainers.image.base.digest"]
            == (tmp_path / "digest").read_text()
        )
        docker("rmi", "--force", built["Id"], engine="podman")
        assert rocmimg("pull", "app", "--arch=gfx942", "--json", env=env).json["image"] == image
        assert inspect(image, "podman")["Id"] == built["Id"]


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_image_without_a_report_is_told_from_engine_trouble(engine):
    with pytest.raises(InputError, match="holds no check report"):
        read_image_report(
            find_engine(engine), inspect(tag("wheels"), engine)["Id"].removeprefix("sha256:")
        )


@pytest.mark.parametrize("name", ["localhost/rocmimg-test:a", "mine:1", "team/mine"])
def test_push_with_nowhere_to_go_is_refused_before_the_build(app, name):
    ran = rocmimg(
        "build", *app(base="localhost/rocmimg-absent:1").flags(), "--push", "-t", name, status=2
    )
    assert "no registry is set" in ran.err


def test_run_without_a_gpu_takes_the_only_arch_that_was_built(app):
    project = app(name="lonely", recipe={"skip-checks": [*STACK_CHECKS, "imports"]})
    command = ["run", project.folder, "--", "printenv", "PYTORCH_ROCM_ARCH"]
    rocmimg("build", *project.flags("gfx950"))
    assert rocmimg(*command).out == "gfx950\n"
    docker("tag", "localhost/rocmimg/lonely:gfx950", "localhost/rocmimg/lonely:gfx942")
    assert "Pass --arch" in rocmimg(*command, status=2).err
    docker("rmi", "localhost/rocmimg/lonely:gfx942")


def test_push_refuses_an_image_whose_checks_were_skipped(app):
    project = app(recipe={"imports": ["app"]})
    project.build()
    assert (
        "has not passed torch-hip, triton-compile"
        in rocmimg("push", project.tag, "--registry=127.0.0.1:1", status=1).err
    )
    assert (
        "rocmimg did not build"
        in rocmimg("push", tag("wheels"), "--registry=127.0.0.1:1", status=2).err
    )


def test_no_credential_reaches_a_layer_history_lock_log_or_command(
    app, monkeypatch, request, tmp_path
):
    private = Index(login=f"me:{PASSWORD}")
    request.addfinalizer(private.close)
    secured = private.address.replace("//", f"//me:{PASSWORD}@")
    private.wheel("small", "1.0")
    private.sdist("built")
    part = private.wheel("part", "1.0").replace(private.address, secured)
    recipe = write_files(
        tmp_path,
        {
            "recipe.toml": tomlkit.dumps(
                {
                    "source": {"path": "app"},
                    "name": "app",
                    "imports": ["small"],
                    "components": [{"name": "part", "url": part}],
                }
            )
        },
    )
    project = app("small", "built")
    project.folder = recipe / "recipe.toml"
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{secured}/simple")
    monkeypatch.setenv("HF_TOKEN", PASSWORD)
    ran = project.build("--verbose", "--debug")
    rocmimg("lock", *project.flags())
    printed = rocmimg(
        "run", project.tag, "--print", "--", "sh", "-c", "echo \"$HF_TOKEN\" 'a b'"
    ).out
    texts = [
        ran.out,
        ran.err,
        printed,
        Path(ran.json["images"][0]["log"]).read_text(),
        (tmp_path / "app-gfx942.lock").read_text(),
    ]
    texts += [docker("history", "--no-trunc", project.tag), json.dumps(inspect(project.tag))]
    assert [text for text in texts if PASSWORD in text] == []
    newer = "find / -xdev -type f -newer /opt/venv/lib/python3.12/site-packages/torch/version.py -print0"
    assert (
        shell(
            project.tag,
            f"{newer} | xargs -0 grep -l -e {PASSWORD} -e 'BEGIN CERTIFICATE' -e {private.address}/simple || :",
        )
        == ""
    )
    assert "pkg:pypi/small@1.0" in shell(project.tag, "cat /opt/rocmimg/reports/sbom.cdx.json")
    without_devices = [word for word in shlex.split(printed) if not word.startswith("--device")]
    assert (
        execute(*without_devices[:2], "--network=none", *without_devices[2:]).out
        == f"{PASSWORD} a b\n"
    )


def test_bake_file_builds(app, tmp_path):
    project = app(recipe={"imports": ["baked"], "skip-checks": STACK_CHECKS}, name="baked")
    bake = rocmimg("matrix", *project.flags(), "--format=bake", "-o", tmp_path / "contexts").out
    (tmp_path / "bake.json").write_text(bake)
    docker(
        "buildx",
        "bake",
        "--allow=network.host",
        "--allow=fs.read=*",
        "--load",
        "-f",
        "bake.json",
        cwd=tmp_path,
    )
    assert shell("localhost/rocmimg/baked:gfx942", "ls /opt/rocmimg/reports").split() == [
        "image-checks.json",
        "sbom.cdx.json",
        "stack-checks.json",
    ]


def test_builder_and_cache_flags_reach_the_engine(app):
    ran = app().build(
        "--builder=no-such-builder",
        "--cache-from=type=local,src=/in",
        "--cache-to=type=inline",
        "--debug",
        status=4,
    )
    assert all(
        flag in ran.err
        for flag in (
            "--builder=no-such-builder",
            "--cache-from=type=local,src=/in",
            "--cache-to=type=inline",
        )
    )


@pytest.fixture(scope="module")
def small_image():
    """Converting a whole stand-in takes minutes, and the converters do not care what an image holds."""
    keep = "RUN cd /; mkdir -p /small/etc /small/work; "
    keep += (
        "cp -L --parents $(ldd /bin/bash | grep -o '/[^ ]*') /bin/bash /bin/sh /usr/bin/env /small"
    )
    launch = json.dumps(json.dumps({"run": {"env": {"AT_LAUNCH": "a b"}}}))
    return derive(
        tag("wheels"),
        keep,
        "FROM scratch",
        "COPY --from=0 /small /",
        "ENV BAKED_IN=yes",
        "WORKDIR /work",
        f"LABEL io.rocmimg.launch={launch}",
    )


def test_sif_runs(small_image, tmp_path):
    script = ["bash", "-c", 'echo "$PWD $BAKED_IN $AT_LAUNCH"']
    command = rocmimg(
        "export",
        small_image,
        "--format=sif",
        "-o",
        tmp_path / "my image.sif",
        "--json",
        "--",
        *script,
    ).json["command"]
    assert execute(*command[:2], "--userns", *command[2:]).out == "/work yes a b\n"
    assert [path.name for path in tmp_path.iterdir()] == ["my image.sif"]


def test_squashfs_carries_enroots_settings(small_image, tmp_path):
    line = rocmimg(
        "export",
        small_image,
        "--format=squashfs",
        "-o",
        tmp_path / "image.sqsh",
        "--gpus=8",
        "--",
        "true",
    ).out
    assert line.startswith(
        f"srun --gpus-per-node=8 --container-image={tmp_path}/image.sqsh --container-workdir=/work"
    )
    files = execute("unsquashfs", "-cat", tmp_path / "image.sqsh", "etc/environment", "etc/rc").out
    assert all(words in files for words in ("BAKED_IN=yes\n", "AT_LAUNCH=a b\n", "cd /work"))


def test_doctor_on_this_engine():
    checks = rocmimg("doctor", "--json").checks
    assert (
        checks["engine"]["status"],
        checks["buildkit"]["status"],
        "GB free" in checks["disk"]["detail"],
    ) == (
        "passed",
        "passed",
        True,
    )


def test_shipped_pipelines_are_valid():
    execute("actionlint", ROOT / ".github/workflows/images.yml", cwd=ROOT)
    assert len(yaml.safe_load((ROOT / ".buildkite/pipeline.yml").read_text())["steps"]) == 3
