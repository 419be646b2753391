"""What the benchmarks share: running a command against the clock, and a row of the table."""

import contextlib
import io
import statistics
import sys
import time
from pathlib import Path

from tests.support.containers import CA_BUNDLE, docker, execute
from tests.support.registry import real_registry
from tests.support.system import HOME

ROCMIMG = Path(sys.executable).with_name("rocmimg")


def timed(*command, **options):
    start = time.perf_counter()
    ran = execute(*command, **options)
    return time.perf_counter() - start, ran


def median_seconds(*command, **options):
    """For commands so short that one run is mostly noise."""
    return statistics.median(timed(*command, **options)[0] for _ in range(15))


def build_by_hand(context, base, image):
    """The seconds that a baseline's Dockerfile takes."""
    options = ["--network=host", f"--secret=id=ca,src={CA_BUNDLE}", f"--build-arg=BASE={base}"]
    return timed("docker", "build", *options, "-t", image, context)[0]


def is_private_engine():
    """Whether the engine is the tests' own, whose cache nobody else wants."""
    return str(HOME) in docker("info")


def row(measure, ours, other, theirs, limit=None, unit="s"):
    target = " | "
    if limit is not None:
        target = f"{limit:.2f} {unit} | {'met' if ours <= limit else 'missed'}"
    print(
        f"| {measure} | {ours:.2f} {unit} | {other}: {theirs:.2f} {unit} | {target} |", flush=True
    )


@contextlib.contextmanager
def quiet_registry(folder):
    """A registry prints its log when it stops, which would land in the table."""
    with contextlib.redirect_stdout(io.StringIO()), real_registry(folder) as registry:
        yield registry
