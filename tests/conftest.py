import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.packages import Index

MANIFESTS = Path(__file__).parents[2] / "shared" / "manifests"


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    folder = tempfile.mkdtemp(prefix="rocmimg-cache-")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ROCMIMG_") or name.endswith("_VISIBLE_DEVICES")]:
            patch.delenv(name)
        patch.setenv("ROCMIMG_CACHE_DIR", folder)
        yield Path(folder)
    shutil.rmtree(folder)


@pytest.fixture
def index(monkeypatch):
    """An index on loopback, which is the only one for the length of the test."""
    server = Index()
    for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UV_DEFAULT_INDEX", server.url)
    yield server
    server.close()


@pytest.fixture
def manifests():
    if not MANIFESTS.is_dir():
        pytest.skip("upstream's manifests are not beside this checkout")
    return MANIFESTS
