"""Installed as a user would, on the oldest and the newest Python. tests/stacks has the others."""

import pytest

from tests.support.releases import assert_lists_and_builds, install


@pytest.mark.parametrize(
    ("python", "installer", "source"), [("3.10", "uv", "git"), ("3.13", "pip", "wheel")]
)
def test_installs_and_builds_from_another_folder(request, tmp_path, python, installer, source):
    program = install(tmp_path, python, installer, source)
    # Only now, since this fixture replaces the real index.
    project = request.getfixturevalue("app")(recipe={"imports": ["app"]})
    assert_lists_and_builds(program, project, tmp_path / "elsewhere")
