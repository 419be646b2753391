"""Private indexes and secrets work in a real build, and leave no trace in its image."""

import json
import os
import tarfile
from pathlib import Path

from rocmimg.build.job import Job
from rocmimg.build.options import Options
from rocmimg.progress import Progress
from rocmimg.recipe.load import load_target
from tests.support.containers import docker, execute, new_tag, python, rocmimg
from tests.support.packages import wheel, write_files
from tests.support.registry import real_registry

SECRET = "made-up-word"
NEEDS_ITS_KEY = (
    "import os, helper; key = os.environ['LICENCE_KEY']; print(key); assert len(key) == 12"
)


def test_build_with_every_kind_of_private_origin(app, index, team, tmp_path, monkeypatch):
    """The default index has its login in netrc, and the project's own index in its address."""
    index.login = f"me:{SECRET}"
    index.wheel("pinned", "9.0")
    index.wheel("plain", "1.0")
    write_files(tmp_path, {"netrc": f"machine 127.0.0.1 login me password {SECRET}\n"})
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    team.login = f"bot:{SECRET}"
    team.wheel("pinned", "1.0")
    helper = team.add("files", *wheel("helper", "1.0")).replace("//", f"//{team.login}@")
    indexes = [
        {"name": "team", "url": team.url.replace("//", f"//{team.login}@"), "explicit": True}
    ]
    project = app(
        "pinned",
        "plain",
        tool={"uv": {"index": indexes, "sources": {"pinned": {"index": "team"}}}},
        build_requires=[f"helper @ {helper}"],
        on_build=NEEDS_ITS_KEY,
        files={".env": SECRET},
        recipe={"build-env": {"LICENCE_KEY": SECRET}, "run": {"env": {"WANDB_API_KEY": SECRET}}},
    )
    ran = project.build("--verbose", "-t", "localhost/rocmimg/app:gfx942")
    assert python(project.tag, "import pinned, plain; print(pinned.__version__)") == "1.0"
    log = Path(ran.json["images"][0]["log"]).read_text()
    assert SECRET not in ran.out + ran.err + log

    docker("save", "-o", tmp_path / "image.tar", project.tag)
    with tarfile.open(tmp_path / "image.tar") as image:
        blobs = [image.extractfile(member).read() for member in image if member.isfile()]
    assert any(b"pinned-1.0.dist-info" in blob for blob in blobs)  # so the layers can be searched
    assert not any(SECRET.encode() in blob for blob in blobs)

    show = ["--network=none", "--", "sh", "-c", 'echo "${#WANDB_API_KEY}"']
    assert rocmimg("run", project.folder, "--arch=gfx942", *show).out == "12\n"
    assert (
        rocmimg("run", project.tag, *show, env=os.environ | {"WANDB_API_KEY": "abc"}).out == "3\n"
    )


def test_rendered_context_says_which_secret_it_lacks(app, tmp_path):
    project = app(
        recipe={"shell": [{"run": f"echo https://me:{SECRET}@example.invalid", "when": "before"}]}
    )
    command = rocmimg("render", *project.flags(), "-o", tmp_path / "context", "--json").json[
        "command"
    ]
    without = [word for word in command if not word.startswith("--secret=id=rocmimg")]
    assert "Pass the --secret flags" in execute(*without, status=1).err


class Warnings(Progress):
    def __init__(self):
        self.heard = []

    def warn(self, text):
        self.heard.append(text)


def test_job_of_the_python_api_warns_and_pushes(app, tmp_path):
    project = app("torch==2.1", recipe={"skip-checks": ["triton-host"]})
    warnings = Warnings()
    with real_registry(tmp_path / "registry") as host:
        options = Options(
            base=project.base, network="host", registry=host, push=True, tags=[new_tag()]
        )
        built = Job(load_target(str(project.folder)), "gfx942", options, warnings).build()
        labels = json.loads(execute("crane", "config", built.tags[0]).out)["config"]["Labels"]
    assert labels["io.rocmimg.name"] == "app"
    assert any(text.startswith("torch==2.1: the base provides") for text in warnings.heard)
