"""These tests need real engines, and fail without them: run `make test`."""

import os
import subprocess

import pytest
import tomlkit

from tests.standin import images
from tests.support.containers import Builder, docker, rocmimg, tags
from tests.support.packages import project_files, write_files


def _image_ids(engine):
    return set(docker("images", "-qa", "--no-trunc", engine=engine).split())


@pytest.fixture(scope="session", autouse=True)
def engines(private_cache):
    """Removes what the tests made. Layer caches go too, if the engine is our private one."""
    for engine, name in (("docker", "vllm"), ("podman", "wheels")):
        if not images.succeeds(engine, "image", "inspect", images.tag(name)):
            pytest.fail(f"{engine} or its stand-in bases are missing; `make test` provides them", pytrace=False)
    before = {engine: (_image_ids(engine), tags(engine)) for engine in ("docker", "podman")}
    yield
    if os.environ.get("PYTEST_XDIST_WORKER"):
        return  # the other workers are still using theirs
    for engine, (old_ids, old_tags) in before.items():
        made = [name for name in tags(engine) - old_tags if name.startswith(("localhost/rocmimg", "127.0.0.1:"))]
        # Untagged layers are surely ours only in a private engine.
        private = str(images.HOME) in docker("info", engine=engine)
        for names in filter(None, (made, private and _image_ids(engine) - old_ids)):
            subprocess.run([engine, "rmi", "--force", *names], capture_output=True)
        if private and engine == "docker":
            docker("builder", "prune", "--force")


@pytest.fixture
def app(tmp_path, index):
    """Writes a tiny project, and returns what builds it."""

    def make(*requires, recipe=None, files=None, base="wheels", name="app", **options):
        folder = write_files(tmp_path / name, project_files(name, requires, **options) | (files or {}))
        if recipe is not None:
            (folder / "rocmimg.toml").write_text(tomlkit.dumps(recipe))
        return Builder(folder, images.tag(base) if base in images.NAMES else base)

    return make


@pytest.fixture(scope="session")
def trl():
    """Real TRL from the real index: the demo's image."""
    image = "localhost/rocmimg-test:trl"
    flags = ["--arch=MI300X", f"--base={images.tag('wheels')}", "--source=pypi:trl==1.9.0", "--network=host"]
    return rocmimg("build", "trl", *flags, "-t", image, "--json").json["images"][0] | {"image": image, "flags": flags}
