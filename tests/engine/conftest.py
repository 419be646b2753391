"""These tests need real engines, and fail without them: run `make test`."""

import pytest
import tomlkit

from tests.standin import images
from tests.support.containers import TRL_FLAGS, Builder, rocmimg
from tests.support.packages import project_files, write_files


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps on one worker the tests that share the TRL image, and those that count Podman's working containers."""
    for item in items:
        if "make_images" in item.name or item.name == "test_skyrl":  # groups start first, and these take longest
            item.add_marker(pytest.mark.xdist_group("long"))
        elif "podman" in item.name:
            item.add_marker(pytest.mark.xdist_group("podman"))
        elif "trl" in item.fixturenames or "trl" in getattr(getattr(item, "callspec", None), "params", {}).values():
            item.add_marker(pytest.mark.xdist_group("trl"))


@pytest.fixture(scope="session", autouse=True)
def engines():
    for engine, name in (("docker", "vllm"), ("podman", "wheels")):
        if not images.succeeds(engine, "image", "inspect", images.tag(name)):
            pytest.fail(f"{engine} or its stand-in bases are missing; `make test` provides them", pytrace=False)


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
    return rocmimg("build", "trl", *TRL_FLAGS, "-t", image, "--json").json["images"][0] | {"image": image}
