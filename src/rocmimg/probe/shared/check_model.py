"""What a check is given, and what it gives back."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .dists import Dist
from .evidence import protection
from .protocol import Status

#: The version of both expected.json and the report.
FORMAT = 1
#: How many characters of an exception a report quotes.
MAX_ERROR_LENGTH = 400
IMPORT_TIMEOUT = 300
REHEARSAL_TIMEOUT = 900


@dataclass
class Expected:
    """What the checks hold an environment to. It is stored in an image as expected.json.

    None means "not known", as for an image that we did not build.
    """

    #: The host's `Policy.probe_rules`.
    rules: dict[str, Any]
    format: int = FORMAT
    arch: str | None = None
    #: A text from the base's labels, which every report repeats.
    notice: str | None = None
    #: Whether PATH and the variables are an image's, rather than those of someone's shell.
    is_image: bool = False
    protected: list[str] | None = None
    #: Name and version of each distribution in the base.
    base: dict[str, str] | None = None
    #: The whole installed set; a version of None accepts any.
    locked: dict[str, str | None] | None = None
    #: Names that may be absent or in any version, because a step said that it replaces them.
    unlocked: list[str] = field(default_factory=list)
    #: What the build compiled.
    built: list[str] = field(default_factory=list)
    #: The requirements that the base already left unmet, as pairs of package and required name.
    inherited_breaks: list[list[str]] | None = None
    #: Likewise for those that are left unmet on purpose. Either name may be "*".
    declared_breaks: list[list[str]] = field(default_factory=list)
    #: The project's own distributions.
    project: list[str] | None = None
    #: The folder that holds its source.
    project_root: str | None = None
    #: The base's packages that the project asks for.
    needed: list[str] | None = None
    #: The project's direct requirements.
    dependencies: list[str] = field(default_factory=list)
    #: Those of them that must import even if the base could not import them either.
    essential: list[str] = field(default_factory=list)
    #: The packages that must work as they did in the base: the protected ones, and those above a
    #: package that the build changed.
    compared: list[str] = field(default_factory=list)
    #: The packages that may fail to import, each with its reason.
    allow_broken: dict[str, str] = field(default_factory=dict)
    imports: list[str] = field(default_factory=list)
    gpu_imports: list[str] = field(default_factory=list)
    #: How many seconds each import may take.
    import_timeout: int = IMPORT_TIMEOUT
    #: The recipe's rehearsal, as a bash script, and how many seconds it may take.
    rehearsal: str | None = None
    rehearsal_timeout: int = REHEARSAL_TIMEOUT
    #: The CUDA-only packages that the recipe allows, each with its reason.
    allow_cuda: dict[str, str] = field(default_factory=dict)
    needs_flash_attn: bool = False
    #: The ids of the checks that are not to run.
    skip: list[str] = field(default_factory=list)
    #: The texts that each of the seal's files must hold, and the installer variables that the
    #: seal was made for.
    seal: dict[str, Any] | None = None
    #: Fingerprint files, oldest first. The runner fills this in.
    fingerprints: list[str] = field(default_factory=list)
    #: What `verify --base` saw in the base, in the form of the build's base-imports.json.
    base_imports: dict[str, Any] = field(default_factory=dict)
    #: The folder for what checks find before the project is added. The runner fills this in too.
    for_later: str | None = None
    #: The files with such findings that still hold, by the check's id. Likewise.
    from_earlier: dict[str, str] = field(default_factory=dict)
    #: The folder with the reports of the build, and whether --gpu was given. Likewise.
    reports: str | None = None
    has_gpu: bool = False

    @property
    def arch_variables(self) -> dict[str, str]:
        """The variables that tell a package the arch, which it would otherwise ask a GPU for."""
        if self.has_gpu or not self.arch:
            return {}
        values = self.rules["arch_env"]
        return {name: value.replace("{arch}", self.arch) for name, value in values.items()}

    def protects(self, dist: Dist) -> bool:
        """Say whether a distribution is protected. Without a list, its name and kind decide."""
        if self.protected is not None:
            return dist.name in self.protected or dist.name in self.rules["triton_names"]
        return protection(dist.name, dist.kind, has_rocm_code=False, rules=self.rules) is not None

    def is_added(self, dist: Dist) -> bool:
        """Say whether a distribution came after the base. If the base is not known, all did."""
        if self.base is None or dist.name in self.built:
            return True
        return self.base.get(dist.name) != dist.version

    def is_needed(self, dist: Dist) -> bool:
        """Say whether the project asks for one of the base's packages.

        If that is not known, the packages with the main kernels are taken to be asked for.
        """
        if self.needed is None:
            return dist.name in self.rules["kernel_libraries"]
        return dist.name in self.needed


class Result(NamedTuple):
    """How a check ended, and the sentence that says why."""

    status: Status
    detail: str
    #: A check sets this only when it reports for another one. The runner fills in the rest.
    id: str = ""
    #: What a failed import or rehearsal printed, on several lines.
    traceback: str = ""
    #: The modules that could not be judged without a GPU. `--gpu` imports them.
    for_gpu: Sequence[str] = ()
    #: For each package at fault, the files that show it. `verify` finds the layer that wrote them.
    paths: Mapping[str, Sequence[str]] | None = None


NO_ARCH = Result(Status.NOT_CHECKED, "no arch is known; pass --arch")


def does_not_apply(reason: str) -> Result:
    """Return the row of a check with nothing to examine. One that cannot tell is not checked."""
    return Result(Status.PASSED, f"does not apply: {reason}")


def first_few(items: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    """Join the first items for a message, and say how many more there are."""
    texts = [str(item) for item in items]
    joined = separator.join(texts[:limit])
    if len(texts) > limit:
        # After whole clauses, a bare "and" would seem to belong to the last one.
        return f"{joined}{separator.removeprefix(',')}and {len(texts) - limit} more"
    return joined


def top_level(name: str) -> str:
    """Return the package of a `module` or a `module:attribute`."""
    return name.partition(":")[0].partition(".")[0]


def error_summary(error: BaseException) -> str:
    """Return an exception's type and the last line of its message."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1]}"[:MAX_ERROR_LENGTH]


def real_paths(paths: Iterable[str]) -> list[str]:
    """Return the paths under which layers hold these files: with no link among their folders."""
    real_folder = functools.cache(os.path.realpath)
    return [os.path.join(real_folder(os.path.dirname(it)), os.path.basename(it)) for it in paths]
