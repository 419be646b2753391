"""These tests need real engines, and fail without them: run `make test`."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.standin import images, tiny
from tests.support.containers import TRL_FLAGS, rocmimg
from tests.support.engines import ENGINES, EngineUser
from tests.support.scheduling import once
from tests.support.system import SUDO, succeeds


@pytest.fixture(scope="session", autouse=True)
def engines():
    for engine, image in (("docker", images.tag("vllm")), ("podman", tiny.TAG)):
        if not succeeds(engine, "image", "inspect", image):
            message = f"{engine} or its stand-in bases are missing; `make test` provides them"
            pytest.fail(message, pytrace=False)


@pytest.fixture(scope="session")
def trl():
    """Real TRL from the real index: the demo's image. One worker builds it for all."""

    def build():
        image = f"localhost/rocmimg-test:trl-{os.urandom(3).hex()}"
        ran = rocmimg("build", "trl", *TRL_FLAGS, "-t", image, "--json")
        return ran.json["images"][0] | {"image": image}

    return once(Path(os.environ["ROCMIMG_CACHE_DIR"], "trl.json"), build)


@pytest.fixture(scope="module", params=ENGINES)
def user(request):
    """Each engine in turn. The folder is not pytest's, which an ordinary user could not enter."""
    folder = Path(tempfile.mkdtemp(prefix="rocmimg-test-"))
    folder.chmod(0o755)
    yield EngineUser(request.param, folder)
    subprocess.run([*SUDO, "rm", "-rf", folder], check=True)
