"""From `make images` to a running container, through a real registry with a login."""

import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tests.standin import tiny
from tests.support.containers import (
    SKIP_OPTIONAL_CHECKS,
    derive,
    docker,
    execute,
    inspect,
    only,
    rocmimg,
    tags,
    tiny_project,
)
from tests.support.hosts import gpu_host
from tests.support.packages import Index
from tests.support.registry import logged_in, real_registry

ROOT = Path(__file__).parents[2]
ARCHS = ("gfx942", "gfx950")


@dataclass
class Team:
    """Three projects, the registry that they go to, and the environment of a user logged in."""

    folder: Path
    host: str
    env: dict

    def __post_init__(self):
        self.registry = f"{self.host}/team"
        self.base = f"{self.host}/base:1"
        self.log = self.folder / "registry/log"

    def make_images(self, *names, status=0, **variables):
        """The stack, the arch and the result in each row of the table."""
        settings = [
            f"STACKS={' '.join(str(self.folder / name) for name in names)}",
            f"ARCHS={' '.join(ARCHS)}",
            f"REGISTRY={self.registry}",
            "PUSH=1",
            f"ROCMIMG={sys.executable} -m rocmimg",
            f"FLAGS=--network=host {' '.join(SKIP_OPTIONAL_CHECKS)}",
        ]
        env = self.env | variables
        table = execute("make", "-s", "images", *settings, cwd=ROOT, env=env, status=status).out
        return [line.split()[:3] for line in table.splitlines() if " gfx9" in line]

    def push_again(self, name, *flags):
        options = ["--arch=gfx942", "--network=host", "--push", f"--registry={self.registry}"]
        options += ["--json", *SKIP_OPTIONAL_CHECKS, *flags]
        return rocmimg("build", self.folder / name, *options, env=self.env).json["images"][0]

    def crane(self, *arguments):
        return execute("crane", *arguments, env=self.env)

    def digest(self, image):
        return self.crane("digest", image).out.strip()

    def remove_local_images(self):
        ours = (self.host, "localhost/rocmimg/one:", "localhost/rocmimg/two:")
        for name in tags():
            if name.startswith(ours):
                docker("rmi", name)


def rows(name, result):
    return [[name, arch, result] for arch in ARCHS]


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    index = Index()
    index.wheel("small", "1.0")
    with real_registry(folder / "registry", login=True) as host:
        env = logged_in(folder / "docker", host) | {"UV_DEFAULT_INDEX": index.url}
        team = Team(folder, host, env)
        docker("tag", tiny.TAG, team.base)
        docker("push", team.base, env=env)
        recipe = {
            "base": dict.fromkeys(ARCHS, team.base),
            "exclude-newer": "2026-07-22",
            "smoke": {"command": "python -c 'import small; print(\"smoked\")'", "gpus": 0},
        }
        for name in ("one", "two"):
            tiny_project(folder, "small", name=name, recipe=recipe | {"imports": [name]})
        tiny_project(folder, "vllm", name="broken", recipe=recipe)
        yield team
    index.close()


@pytest.fixture(scope="module", autouse=True)
def published(team):
    """What the first `make images` gave. The engine keeps none of it: tests pull what they need."""
    table = team.make_images("broken", "one", "two", status=2)
    images = [inspect(f"localhost/rocmimg/one:{arch}") for arch in ARCHS]
    team.remove_local_images()
    return SimpleNamespace(table=table, images=images)


@pytest.fixture
def node(team, tmp_path):
    """The environment of a machine with one gfx950."""
    root = gpu_host(tmp_path / "node", [90500])
    return team.env | {"ROCMIMG_HOST_ROOT": str(root), "ROCMIMG_REGISTRY": team.registry}


def test_make_images_goes_on_after_a_stack_that_fails(published):
    wanted = [*rows("broken", "failed"), *rows("one", "pushed"), *rows("two", "pushed")]
    assert published.table == wanted


def test_image_names_the_digest_of_its_base(team, published):
    labels = published.images[0]["Config"]["Labels"]
    assert labels["org.opencontainers.image.base.digest"] == team.digest(team.base)


def test_archs_share_the_dependencies_and_the_seal(published):
    first, second = (image["RootFS"]["Layers"] for image in published.images)
    shared = len(inspect(tiny.TAG)["RootFS"]["Layers"]) + 2
    assert first[:shared] == second[:shared]


def test_new_machine_skips_what_is_published_and_downloads_nothing(team, tmp_path):
    team.remove_local_images()
    team.log.write_text("")
    table = team.make_images("one", "two", ROCMIMG_CACHE_DIR=str(tmp_path))
    assert table == [*rows("one", "skipped"), *rows("two", "skipped")]
    assert "/blobs/" not in team.log.read_text()
    assert [name for name in tags() if name.startswith(team.host)] == []


def listed_tags(team):
    return rocmimg("tags", "one", "--registry", team.registry, "--json", env=team.env).json["tags"]


def test_tags_lists_the_registrys_images_and_not_their_attachments(team):
    in_registry = set(team.crane("ls", f"{team.registry}/one").out.split())
    listed = listed_tags(team)
    attachments = {entry["digest"].replace(":", "-") for entry in listed}
    assert attachments < in_registry
    assert [entry["tag"] for entry in listed] == sorted(in_registry - attachments)


def test_tags_describes_an_image_without_downloading_a_layer(team):
    layers = team.crane("manifest", f"{team.registry}/one:gfx942").json["layers"]
    team.log.write_text("")
    entry = listed_tags(team)[0]
    assert entry["arch"] == "gfx942"
    assert entry["digest"] == team.digest(f"{team.registry}/one:gfx942")
    assert entry["size"] == sum(layer["size"] for layer in layers)
    assert entry["versions"]["torch"] == "2.13.0+rocm7.2"
    assert "triton-host" in entry["not_checked"]
    assert [layer for layer in layers if layer["digest"] in team.log.read_text()] == []


def test_tags_without_the_login_says_how_to_log_in(team):
    assert "docker login" in rocmimg("tags", "one", "--registry", team.registry, status=4).err


def test_pull_takes_the_arch_of_the_nodes_gpu(team, node):
    image = f"{team.registry}/one:gfx950"
    pulled = rocmimg("pull", "one", "--json", env=node).json
    assert pulled == {"image": image, "digest": team.digest(image)}
    checks = rocmimg("verify", image, "--json", *only("gfx-code", "protected-files")).checks
    assert checks["gfx-code"]["detail"].startswith("gfx950")


def test_pull_of_an_arch_that_is_not_published_names_those_that_are(node):
    refused = rocmimg("pull", "one", "--arch=gfx90a", env=node, status=2)
    assert "It has gfx942, gfx950" in refused.err


def test_run_pulls_the_image_and_runs_its_smoke_command(team):
    team.remove_local_images()
    flags = ["--arch=gfx942", "--registry", team.registry, "--smoke"]
    assert rocmimg("run", "two", *flags, env=team.env).out == "smoked\n"


def test_run_refuses_an_image_for_another_gpu(team, node):
    refused = rocmimg("run", f"{team.registry}/two:gfx942", env=node, status=3)
    assert "built for gfx942, not gfx950" in refused.err


def test_kubernetes_job_names_the_image_by_digest(team, node):
    job = yaml.safe_load(rocmimg("export", "one", "--format=kubernetes", "--smoke", env=node).out)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    digest = team.digest(f"{team.registry}/one:gfx950")
    assert container["image"] == f"{team.registry}/one@{digest}"


def test_image_made_on_top_of_ours_is_checked_afresh_before_a_push(node):
    """It inherits our report, which no longer speaks for it."""
    image = rocmimg("pull", "one", "--json", env=node).json["image"]
    harmed = derive(image, f"RUN echo >> {tiny.SITE}/torch/hub.py")
    assert "protected-files" in rocmimg("push", harmed, env=node, status=1).err


def test_build_without_a_date_is_never_skipped_and_a_skip_moves_the_tag_back(team):
    moving = f"{team.registry}/two:gfx942"
    dated_digest = team.digest(moving)
    first = team.push_again("two", "--no-exclude-newer")
    second = team.push_again("two", "--no-exclude-newer")
    assert [first["status"], second["status"]] == ["pushed", "pushed"]
    assert first["tags"] == second["tags"]
    assert team.digest(moving) != dated_digest

    dated = team.push_again("two")
    assert dated["status"] == "skipped"
    assert dated["tags"] != first["tags"]
    assert team.digest(moving) == dated_digest


def test_tag_of_the_users_own_is_pushed_for_an_image_that_is_published(team):
    team.push_again("two", "-t", f"{team.registry}/two:mine")
    assert "mine" in team.crane("ls", f"{team.registry}/two").out.split()
