"""The lock: how an image differs from its base. It names no address of the default index, so any mirror serves it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from rocmimg.errors import InputError
from rocmimg.image.base import LockedBase
from rocmimg.project.findings import Finding
from rocmimg.system.formats import refuse_newer
from rocmimg.system.textfiles import read_text

FORMAT = 1
MAX_BYTES = 64 << 20


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class LockedPackage(_Record):
    name: str
    version: str
    kind: Literal["wheel", "sdist"] = "wheel"
    hashes: list[str]
    #: Only for a package from an index that the recipe names.
    index: str | None = None
    url: str | None = None

    @property
    def line(self) -> str:
        source = f" @ {self.url}" if self.url else f"=={self.version}"
        return self.name + source + "".join(f" --hash=sha256:{digest}" for digest in self.hashes)


class Resolution(_Record):
    """One answer from the resolver, which holds for as long as its inputs do."""

    #: A hash of everything that went into it.
    inputs: str
    packages: list[LockedPackage] = []
    findings: list[Finding] = []
    #: Pairs of a package and a requirement of it that is knowingly unmet.
    declared_breaks: list[tuple[str, str]] = []
    #: For each package that the base held back, the release that it could not have.
    newest: dict[str, str] = {}


class Lock(_Record):
    format: int = FORMAT
    name: str
    arch: str
    base: LockedBase
    #: The commit for each git ref, and the hash for each download.
    sources: dict[str, Annotated[str, StringConstraints(pattern=r"^[0-9a-f]+$")]] = {}
    #: What goes into a base that has no torch.
    torch: Resolution | None = None
    resolution: Resolution
    #: The build requirements of everything that is built from source.
    builds: dict[str, Resolution] = {}

    @property
    def resolutions(self) -> list[Resolution]:
        return [self.resolution, *self.builds.values(), *filter(None, [self.torch])]

    def dumps(self) -> str:
        return json.dumps(self.model_dump(mode="json", exclude_none=True), indent=1) + "\n"


def read_lock(path: Path) -> Lock:
    hint = "Restore it, or delete it and run `rocmimg lock`."
    try:
        data = json.loads(read_text(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a lock: {error}", hint) from error
    refuse_newer(data.get("format") if isinstance(data, dict) else None, FORMAT, str(path))
    try:
        return Lock.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{path} is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}", hint
        ) from error
