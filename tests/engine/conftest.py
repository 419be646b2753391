"""These tests need real engines, and fail without them: run `make test`."""

import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import tomlkit

from rocmimg.system import storage
from tests.standin import images
from tests.support.containers import TRL_FLAGS, Builder, rocmimg
from tests.support.engines import ENGINES, EngineUser
from tests.support.packages import project_files, write_files
from tests.support.system import SUDO


def podman_to_ourselves():
    """Its working containers carry no label, so a test that counts them must have it alone."""
    return storage.locked(storage.cache_dir("tests") / "podman")


@pytest.fixture(autouse=True)
def one_podman_test_at_a_time(request):
    is_ours_to_lock = "podman" in request.node.name and "user" not in request.fixturenames
    with podman_to_ourselves() if is_ours_to_lock else nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def engines():
    for engine, name in (("docker", "vllm"), ("podman", "wheels")):
        if not images.succeeds(engine, "image", "inspect", images.tag(name)):
            pytest.fail(
                f"{engine} or its stand-in bases are missing; `make test` provides them",
                pytrace=False,
            )


@pytest.fixture
def app(tmp_path, index):
    """Writes a tiny project, and returns what builds it."""

    def make(*requires, recipe=None, files=None, base="wheels", name="app", **options):
        folder = write_files(
            tmp_path / name, project_files(name, requires, **options) | (files or {})
        )
        if recipe is not None:
            (folder / "rocmimg.toml").write_text(tomlkit.dumps(recipe))
        return Builder(folder, images.tag(base) if base in images.NAMES else base)

    return make


@pytest.fixture(scope="session")
def trl():
    """Real TRL from the real index: the demo's image."""
    image = "localhost/rocmimg-test:trl"
    return rocmimg("build", "trl", *TRL_FLAGS, "-t", image, "--json").json["images"][0] | {
        "image": image
    }


@pytest.fixture(scope="module", params=ENGINES)
def user(request):
    """Each engine in turn. The folder is not pytest's, which an ordinary user could not enter."""
    folder = Path(tempfile.mkdtemp(prefix="rocmimg-test-"))
    folder.chmod(0o755)
    with podman_to_ourselves() if request.param == "podman" else nullcontext():
        yield EngineUser(request.param, folder)
    subprocess.run([*SUDO, "rm", "-rf", folder], check=True)
