"""Builds of one package under several names never overwrite each other."""

import pytest

from rocmimg.errors import RefusedError
from rocmimg.image.inventory import Installed
from tests.support.planning import finding, locked, modelled

HEADLESS = "opencv-python-headless"
WINDOWED = "opencv-python"


@pytest.fixture(autouse=True)
def releases(index):
    for name in (HEADLESS, WINDOWED):
        for version in ("4.10", "4.11", "4.13"):
            index.wheel(name, version)
    index.wheel("video", "1.0", [WINDOWED])


def base(asks=HEADLESS):
    return modelled(Installed(HEADLESS, "4.11"), Installed("vllm", "0.23.0", [asks], rocm=True))


@pytest.mark.parametrize(
    ("requires", "installed"),
    [
        (WINDOWED, {}),
        (f"{WINDOWED}==4.11", {}),
        (f"{WINDOWED}>=4.13", {HEADLESS: "4.13"}),
        ("video", {"video": "1.0"}),
    ],
)
def test_bases_variant_stands_for_the_other_at_a_version_that_suits(plan, requires, installed):
    made = plan(requires, base=base())
    assert locked(made) == installed
    assert finding(made, "overridden", WINDOWED).warning
    assert [row.action for row in made.findings if row.name == WINDOWED] == ["overridden"]
    assert ("*", WINDOWED) in made.lock.resolution.declared_breaks


def test_of_two_new_variants_one_is_installed(plan):
    assert locked(plan("video", HEADLESS)) == {"video": "1.0", HEADLESS: "4.13"}


def test_way_out_that_the_warning_gives_takes_the_other(plan):
    assert locked(plan(WINDOWED, base=base(), recipe={"remove": [HEADLESS]})) == {WINDOWED: "4.13"}


def test_variants_with_no_version_in_common_are_refused(plan):
    with pytest.raises(RefusedError, match=f"{WINDOWED} would overwrite {HEADLESS}"):
        plan(f"{WINDOWED}==4.10", base=base(f"{HEADLESS}>=4.11"))


def test_lock_with_a_variant_left_out_stays_current(plan):
    first = plan(WINDOWED, base=base())
    again = plan(WINDOWED, base=base(), previous=first.lock, frozen=True)
    assert (again.lock, again.findings) == (first.lock, first.findings)
