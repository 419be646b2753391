"""What a build stores in its image is enough for `verify` to see later harm."""

import pytest

from tests.standin import tiny
from tests.support.containers import derive, rocmimg, tiny_project
from tests.support.packages import Index, wheel

DAMAGE = [
    f"RUN python -m zipfile -e /ctx/needy*.whl {tiny.SITE}",
    f"RUN rm -r /etc/uv/uv.toml {tiny.SITE}/torchvision*",
    "ENV PIP_CONSTRAINT=/dev/null",
]


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    index = Index()
    project = tiny_project(tmp_path_factory.mktemp("built"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UV_DEFAULT_INDEX", index.url)
        project.build()
    index.close()
    image = derive(project.tag, *DAMAGE, files=dict([wheel("needy", "1.0", ["absent"])]))
    return rocmimg("verify", image, "--json", status=1).checks


@pytest.mark.parametrize(
    ("check", "words"),
    [
        ("lock", "needy 1.0 is not in the lock"),
        ("requirements", "needy needs absent but finds none"),
        ("protected-files", "torchvision 0.28.0+rocm7.2 was uninstalled"),
        ("seal", "/etc/uv/uv.toml no longer has"),
        ("seal", "PIP_CONSTRAINT is set"),
    ],
)
def test_verify_fails(checks, check, words):
    assert checks[check]["status"] == "failed"
    assert words in checks[check]["detail"]
