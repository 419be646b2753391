"""Builds the stand-ins that hold vLLM's or SGLang's real Python from the index: `make stacks`."""

import json
from pathlib import Path

from rocmimg.plan.uv import Uv
from rocmimg.system.downloads import download
from rocmimg.system.index_settings import HostSettings
from tests.standin import images
from tests.support.planning import modelled

#: `day` is the release day, and `parent` a key of images.TORCH. Other versions are as near the
#: real image's as can be.
RELEASES = {
    "vllm-0.23.0": {
        "day": "2026-06-13",
        "parent": "3.12-old",
        "torch": "2.10.0+git8514f05",
        "triton": "3.6.0",
    },
    "vllm-0.26.0": {
        "day": "2026-07-26",
        "parent": "3.12",  # the real one has torch 2.11, which conda-forge lacks
        "torch": "2.13.0+git733fca1",
        "triton": "3.6.0",
    },
    "vllm-0.32.0": {
        "day": "2026-10-19",
        "parent": "3.12",
        "torch": "2.13.0+git733fca1",
        "triton": "3.8.0",
    },
    "sglang-0.5.10": {
        "day": "2026-04-06",
        "parent": "3.10",
        "torch": "2.10.0a0+git7bcbafe",
        "kernel": "0.4.1",
    },
    "sglang-0.5.12.post1": {
        "day": "2026-05-23",
        "parent": "3.10",
        "torch": "2.10.0+rocm7.2.0.lw.git7e1940d4",
        "kernel": "0.4.2.post2",
    },
    "sglang-0.5.15.post1": {
        "day": "2026-07-15",
        "parent": "3.10",
        "torch": "2.10.0+rocm7.2.0.lw.git7e1940d4",
        "kernel": "0.4.4",
    },
}
FILES = ("serving.Dockerfile", "serving_shape.py", "shape.py", "kernel.hip")


def fetch_release(name, version, python, folder):
    """Download vLLM's or flash-attn's sdist, or SGLang's wheel, and return the file's name."""
    settings = HostSettings.discover()
    release = Uv(settings, modelled(python=f"{python}.0")).releases([f"{name}=={version}"])[name]
    url = release.wheels[0].url if name == "sglang" else release.sdists[0].url
    file = folder / Path(url).name
    with file.open("wb") as output:
        download(url, output, settings)
    return file.name


def ensure(name):
    """Build the stand-in unless Docker has one made from today's files, and return its tag."""
    engine, _, version = name.partition("-")
    release = RELEASES[name] | {"engine": engine, "version": version}
    wanted = {engine: version, "flash-attn": "2.8.3"} if engine == "vllm" else {engine: version}

    def add_sources(context):
        python = release["parent"].partition("-")[0]
        files = {
            package: fetch_release(package, pin, python, context) for package, pin in wanted.items()
        }
        (context / "release.json").write_text(json.dumps(release | {"files": files}))

    images.ensure_shaped(name, "docker", release["parent"], FILES, engine, release, add_sources)
    return images.tag(name)
