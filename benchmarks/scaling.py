"""How the inventory's time and memory grow with the number and the size of files."""

import subprocess
import sys
import time
from pathlib import Path

from rocmimg.inspection.inventory import take_inventory
from rocmimg.progress import Progress
from rocmimg.system.probe_runner import LocalEnvironment
from tests.support.binaries import bundle, elf
from tests.support.packages import metadata, write_files

# In a process of its own, so that the peak memory of its children is the probe's alone.
MEASURE = """
import resource, sys
from benchmarks.scaling import inventory_seconds
seconds = inventory_seconds(*sys.argv[1:])
print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def make_environment(folder, files, library_bytes=0):
    """One distribution with that many small files, and optionally a sparse GPU library."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    site = next(folder.glob("lib/*/site-packages"))
    contents = {
        f"torch/part{number // 100}/file{number}.py": f"value = {number}\n" * 20
        for number in range(files)
    }
    contents |= {
        "torch/__init__.py": "",
        "torch/lib/libtorch_hip.so": elf({".hip_fatbin": bundle("gfx942")}),
    }
    record = "".join(f"{name},,\n" for name in contents)
    write_files(
        site,
        contents
        | {
            "torch-1.dist-info/METADATA": metadata("torch", "1"),
            "torch-1.dist-info/RECORD": record,
        },
    )
    if library_bytes:
        with (site / "torch/lib/libtorch_hip.so").open("r+b") as library:
            library.truncate(library_bytes)
    return folder


def inventory_seconds(environment, fingerprints):
    start = time.perf_counter()
    inventory = take_inventory(LocalEnvironment(environment), Progress(), Path(fingerprints))
    assert inventory.distributions["torch"].targets == ["gfx942"]
    return time.perf_counter() - start


def measure(environment):
    """Seconds, and the probe's peak bytes."""
    command = [sys.executable, "-c", MEASURE, environment, environment / "fingerprints"]
    return tuple(
        map(
            float,
            subprocess.run(command, check=True, capture_output=True, text=True).stdout.split(),
        )
    )
