"""Gives the next step for a failed import, by its cause."""

from __future__ import annotations

import importlib.util
import re

from ..shared.check_model import Expected, top_level
from ..shared.dists import Dist, canonical
from ..shared.evidence import library_stem
from .suspects import provider_of, raiser_of

_NO_MODULE = re.compile(r"No module named '([\w.]+)'")
_NO_NAME = re.compile(
    r"cannot import name '\w+' from '([\w.]+)'|module '([\w.]+)' has no attribute"
)
_NO_LIBRARY = re.compile(r"([\w.+-]+\.so[\w.]*): cannot open shared object file")
_NO_SYMBOL = re.compile(r"undefined symbol|version `.*' not found")


def next_step(error: str, files: list[str], expected: Expected) -> str:
    """`files` are those that the error passed through, the outermost first."""
    raiser = raiser_of(files)
    if raiser and raiser.name in (expected.project or ()):
        raiser = None
    if "empty namespace package" in error:
        return "That folder has no __init__.py. Name a module within it in `imports`."
    if library := _NO_LIBRARY.search(error):
        if library_stem(library[1]) in expected.rules["cuda_libraries"]:
            return (
                "That is NVIDIA's library. Build the package for ROCm as a component, or `drop` it."
            )
        return f"Name the Debian package that has {library[1]} in `apt-runtime`."
    if _NO_SYMBOL.search(error):
        return "It was compiled against other libraries than the base's. Build it as a component."
    if missing := _NO_MODULE.search(error) or _NO_NAME.search(error):
        return _for_what_is_missing(missing[missing.lastindex or 1], raiser, expected)
    if raiser:
        return (
            f"{raiser} itself raises this. Try another release of it with `add`; "
            "if it only needs a GPU, move the import to `gpu-imports`."
        )
    return (
        "The project's own code raises this. Mend that, or name another module in `imports`; "
        "if it only needs a GPU, move it to `gpu-imports`."
    )


def _for_what_is_missing(module: str, importer: Dist | None, expected: Expected) -> str:
    package = top_level(module)
    if package == "__main__" or importlib.util.find_spec(package) is None:
        return for_an_absent(canonical(package), expected)
    provider = provider_of(package)
    if provider is None or provider.name in (expected.project or ()):
        return "The project has no such module or name. Correct `imports`, or the code."
    if importer and importer.name == provider.name:
        return f"{provider} is incomplete. Take another release of it, or another base."
    who = str(importer) if importer else "The project"
    problem = f"{who} was written for another release of {provider.name} than {provider.version}."
    if not expected.protects(provider):
        return f"{problem} Give it a range with `add`. A newer one needs a later `exclude-newer`."
    if importer and expected.is_added(importer):
        return f"{problem} Take another release of {importer.name} with `add`, or another base."
    return f"{problem} `rocmimg bases` ranks the bases that have others."


def for_an_absent(name: str, expected: Expected) -> str:
    """Return the next step for a package that is not installed."""
    if any(it == name or it.startswith(f"{name}-") for it in expected.rules["cuda_only"]):
        return f"{name} is CUDA-only. Import it only where it is used, or build it as a component."
    if name in expected.rules["protected_names"]:
        return f"Only a base or a component can supply {name}. `rocmimg bases` ranks the bases."
    return f"Nothing installs {name}. Choose the extra that has it, or name its package in `add`."
