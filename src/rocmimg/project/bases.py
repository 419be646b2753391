"""The bases that `init` proposes, from constraints/bases.toml."""

from __future__ import annotations

import functools

from packaging.specifiers import SpecifierSet
from pydantic import BaseModel

from rocmimg.system.resources import CONSTRAINTS
from rocmimg.system.textfiles import read_toml


class KnownBase(BaseModel, defer_build=True):
    """One family of base images. The file says what each key means."""

    needs: list[str]
    engine: str | None = None
    why: str
    python: str
    has: list[str]
    images: dict[str, str]

    def is_named_by(self, repository: str) -> bool:
        """Say whether an image's repository holds this serving engine, going by its name."""
        known = [image.rpartition(":")[0] for image in self.images.values()]
        return bool(self.engine) and (repository in known or str(self.engine) in repository)

    def suits_python(self, specifier: str) -> bool:
        """Say whether a range allows this Python. Its patch level is not known here."""
        return not (SpecifierSet(specifier) & f"=={self.python}.*").is_unsatisfiable()


@functools.cache
def known_bases() -> list[KnownBase]:
    """Return the catalogue. Its last entry serves a project that needs no serving engine."""
    return [KnownBase(**entry) for entry in read_toml(CONSTRAINTS / "bases.toml")["base"]]


def bases_for_python(specifier: str) -> list[str]:
    """Return one image of each family whose Python is in this range."""
    suitable = [base for base in known_bases() if base.suits_python(specifier)]
    return [next(iter(base.images.values())) for base in suitable]


class Toolkit(BaseModel, defer_build=True):
    """A large library that projects import without declaring it."""

    module: str
    #: The distributions that provide it.
    packages: list[str]
    advice: str


def known_toolkits() -> list[Toolkit]:
    """Return the libraries that `init` looks for among a project's imports."""
    return [Toolkit(**entry) for entry in read_toml(CONSTRAINTS / "bases.toml")["toolkit"]]
