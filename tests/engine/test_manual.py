"""The tutorial, the README's output and the Python example, run as they are written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.standin.images import tag
from tests.support.containers import ROCMIMG, execute
from tests.support.packages import write_files

ROOT = Path(__file__).parents[2]
#: The one difference from a reader's shell: the stand-in takes the place of the base.
ON_THE_STAND_IN = f"""
rocmimg() {{
    case $1 in plan|build|lock) set -- "$@" --base={tag("pytorch")} --network=host;; esac
    {shlex.join(ROCMIMG)} "$@"
}}
"""


def files_of(page):
    return dict(re.findall(r'(?s)```\w+ title="(.+?)"\n(.*?)```', (ROOT / page).read_text()))


def commands_of(page):
    """Each command, with the lines that the page shows after it."""
    for block in re.findall(r"(?s)```console\n(.*?)```", (ROOT / page).read_text()):
        for entry in re.split(r"(?m)^\$ ", block)[1:]:
            command, *shown = entry.splitlines()
            yield command, shown


def assert_shows(shown, output):
    """The lines follow each other in the output, and ... stands for anything."""

    def squeezed(text):
        return " ".join(text.split())

    parts = squeezed("\n".join(shown)).split("...")
    assert re.search(".*".join(re.escape(part.strip()) for part in parts), squeezed(output)), output


def test_manual_is_true(tmp_path):
    write_files(tmp_path, files_of("docs/tutorial.md"))
    outputs = {}
    for command, shown in commands_of("docs/tutorial.md"):
        script = ["bash", "-c", ON_THE_STAND_IN + command]
        options = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(script, cwd=tmp_path, stdout=subprocess.PIPE, **options)
        assert_shows(shown, done.stdout)
        assert bool(done.returncode) == bool(re.search("error:|conflict", " ".join(shown))), command
        outputs.setdefault(command, done.stdout)
    assert len(outputs) > 8

    in_readme = list(commands_of("README.md"))
    assert len(in_readme) == 2
    for command, shown in in_readme:
        assert_shows(shown, outputs[command])

    write_files(tmp_path, files_of("docs/api.md"))
    said = execute(sys.executable, "build.py", tag("pytorch"), cwd=tmp_path).out
    assert "built localhost/rocmimg/tinytrain:gfx942 and did not check flash-attn" in said
