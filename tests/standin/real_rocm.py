"""Builds the stand-in with Debian's real hipcc, HIP runtime and math libraries: `make stacks`."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.standin import images
from tests.support.dockers import CURRENT_SUITE
from tests.support.system import HOME, SUDO, apt_install, say, succeeds, unpacked_from_debian

NAME = "real-rocm"
DEBIAN_PACKAGES = "ca-certificates,g++,git,patch,hipcc,libamdhip64-dev,librocfft0"
#: Only unstable has these. They hold code for many archs, and link to the same HIP.
FROM_UNSTABLE = ("libhipblaslt1", "librocrand1")
FILES = ("real_rocm.Dockerfile", "real_rocm_shape.py", "shape.py", "extension.hip")


def debian_with_rocm():
    image = images.tag(f"debian-{images.digest(CURRENT_SUITE, DEBIAN_PACKAGES)}")
    if succeeds("docker", "image", "inspect", image):
        return image
    apt_install("mmdebstrap")
    say("Bootstrapping Debian with hipcc (a few minutes)")
    # mmdebstrap does not inherit apt's settings, and a mirror's dates may need this one.
    dates = subprocess.check_output(["apt-config", "dump", "Acquire::Check-Valid-Until"], text=True)
    options = [f"--aptopt={line.removesuffix(';')}" for line in dates.splitlines()]
    options += ["--quiet", "--variant=apt", f"--include={DEBIAN_PACKAGES}"]
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        archive = f"{folder}/debian.tar"
        subprocess.run([*SUDO, "mmdebstrap", *options, CURRENT_SUITE, archive], check=True)
        subprocess.run(["docker", "import", archive, image], check=True, stdout=subprocess.DEVNULL)
    return image


def ensure():
    """Build the stand-in unless Docker has one made from today's files, and return its tag."""
    debian = debian_with_rocm()

    def add_sources(context):
        libraries = unpacked_from_debian("sid", *FROM_UNSTABLE)
        shutil.copytree(libraries / "usr/lib", context / "lib", symlinks=True)
        dockerfile = Path(context, FILES[0])
        dockerfile.write_text(dockerfile.read_text().replace("DEBIAN_WITH_ROCM", debian))

    images.ensure_shaped(NAME, "docker", "3.12", FILES, NAME, [debian, FROM_UNSTABLE], add_sources)
    return images.tag(NAME)
