"""What the tiny base cannot show: a real HIP compiler, and real apt."""

from pathlib import Path

from tests.support.containers import shell
from tests.support.packages import project_files, write_files

KERNEL = (Path(__file__).parents[1] / "standin" / "kernel.hip").read_text()
COMPILE = """
import subprocess
subprocess.run(
    "clang-22 -xhip -nogpulib -nogpuinc -fPIC -c --offload-arch=$PYTORCH_ROCM_ARCH kernel.hip"
    " && gcc -shared kernel.o -l:libamdhip64.so.5 -o ext/kernels.so",
    shell=True,
    check=True,
)
"""
#: These read all of a real torch, which other tests have them do.
SKIPS = ["--skip-check=protected-files", "--skip-check=imports"]


def test_component_compiles_with_clang_for_the_arch(app, tmp_path):
    files = project_files("ext", ["torch"], on_build=COMPILE) | {"kernel.hip": KERNEL}
    write_files(tmp_path / "ext", files)
    project = app(base="wheels", recipe={"components": [{"name": "ext", "path": "../ext"}]})
    result = project.build(*SKIPS, arch="gfx950").checks["gfx-code"]
    assert result["status"] == "passed"
    assert "ext/kernels.so of ext 1.0" in result["detail"]


def test_apt_installs_a_package(app):
    project = app(base="wheels", recipe={"apt": ["hello"]})
    project.build(*SKIPS)
    assert shell(project.tag, "hello") == "Hello, world!"
