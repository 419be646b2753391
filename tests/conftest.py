import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.packages import Index

MANIFESTS = Path(__file__).parents[2] / "shared" / "manifests"


def pytest_configure(config):
    """One throwaway cache and none of the user's settings, for this process and its workers."""
    if hasattr(config, "workerinput"):
        return
    for name in list(os.environ):
        if (name.startswith("ROCMIMG_") and name != "ROCMIMG_DEV_HOME") or name.endswith("_VISIBLE_DEVICES"):
            del os.environ[name]
    folder = os.environ["ROCMIMG_CACHE_DIR"] = tempfile.mkdtemp(prefix="rocmimg-cache-")
    os.environ["ROCMIMG_HOST_ROOT"] = f"{folder}/no-gpus"
    config.add_cleanup(lambda: shutil.rmtree(folder))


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
