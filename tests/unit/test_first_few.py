"""How the checks shorten a list."""

import pytest

from rocmimg.probe.shared.check_model import first_few


@pytest.mark.parametrize(
    ("items", "separator", "text"),
    [
        (["a", "b"], ", ", "a, b"),
        (["a", "b", "c", "d"], ", ", "a, b and 2 more"),
        (["a fails", "b needs c", "d fails"], "; ", "a fails; b needs c; and 1 more"),
    ],
)
def test_the_rest_is_counted(items, separator, text):
    assert first_few(items, limit=2, separator=separator) == text
