"""`build --keep-failed`. tests/engine/test_contract.py has a failed step on every engine."""

import pytest

from tests.support.containers import docker, execute, kept_shell, new_tag, rocmimg, tags

KEPT = "localhost/rocmimg-failed/{}:gfx942"


@pytest.mark.parametrize(
    ("name", "recipe", "flags", "fault"),
    [
        ("imports", {"imports": ["absent"]}, [], "No module named 'absent'"),
        ("stack", None, ["--skip-check=triton-compile"], "check triton-host [failed]"),
        ("rehearsal", {"rehearsal": {"command": "echo KeyError: lr; false"}}, [], "KeyError: lr"),
    ],
)
def test_failed_check_fails_again_in_the_shell(app, name, recipe, flags, fault):
    project = app(name=f"failing-{name}", recipe=recipe)
    ran = project.build("--keep-failed", *flags, every_check=bool(flags), status=1)
    assert project.tag not in tags()
    shell, again = kept_shell(ran)
    assert KEPT.format(f"failing-{name}") in shell
    assert fault in execute(*shell, "-c", again, status=1).out


def test_kept_image_is_neither_run_nor_pushed_nor_built_on_under_any_name(app):
    project = app(name="broken", recipe={"imports": ["absent"]})
    project.build("--keep-failed", status=1)
    docker("tag", KEPT.format("broken"), renamed := new_tag())
    for command in (
        ["run", renamed, "--gpus=none", "--", "true"],
        ["push", renamed, "--registry=127.0.0.1:1/team"],
        ["plan", project.folder, "--arch=gfx942", f"--base={renamed}"],
    ):
        assert "failed at image-checks, and is not checked" in rocmimg(*command, status=2).err
    assert "there is no image of broken" in rocmimg("run", "broken", "--arch=gfx942", status=2).err


def test_failure_in_a_templates_own_instruction_says_that_nothing_was_kept(app):
    block = "{% block system %}\nRUN false\n{% endblock %}"
    project = app(name="own-run", recipe={"template": "own.j2"}, files={"own.j2": block})
    assert "Nothing was kept" in project.build("--keep-failed", status=1).err
    assert KEPT.format("own-run") not in tags()
