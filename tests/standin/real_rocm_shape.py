"""Runs inside the build of the stand-in with real ROCm, and gives torch a library from hipcc."""

import sys
import sysconfig

import shape

ARCHS = ("gfx90a", "gfx942", "gfx1100")


def compile_with_hipcc(path, archs, compress):
    # Debian's clang takes only the first of several archs in one flag.
    flags = [f"--offload-arch={arch}" for arch in archs]
    headers = f"-I{sysconfig.get_path('include')}"
    shape.run("hipcc", "-shared", "-fPIC", headers, *flags, "/ctx/extension.hip", "-o", path)


if __name__ == "__main__":
    shape.install(sys.executable, "triton==3.7.1")
    shape.hip_library = compile_with_hipcc
    shape.rocm_torch("2.13.0+rocm6.4", "2.13.0+rocm6.4", ARCHS)
    version = shape.SITE / "torch/version.py"
    shape.write(version, version.read_text().replace("7.2.53211", "6.4.43483"))
