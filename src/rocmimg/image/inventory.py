"""What a base holds, as the probe found it."""

from __future__ import annotations

import gzip
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rocmimg.errors import RefusedError
from rocmimg.policy import load_policy
from rocmimg.probe.evidence import covers, protection
from rocmimg.probe.requirements import Break, find_breaks
from rocmimg.system import storage
from rocmimg.system.formats import refuse_newer

FORMAT = 1


@dataclass(frozen=True)
class Installed:
    name: str
    version: str
    requires: list[str] = field(default_factory=list)
    #: wheel, editable, egg or system.
    kind: str = "wheel"
    location: str = ""
    rocm: bool = False
    cuda: bool = False
    #: None when it has no GPU code, or that cannot be read.
    targets: list[str] | None = None


@dataclass(frozen=True)
class Inventory:
    python: str
    prefix: str
    site_packages: str
    markers: dict[str, str]
    glibc: str
    hip: str | None
    rocm: str | None
    distributions: dict[str, Installed]
    installer_settings: dict[str, Any]
    #: The file with every distribution's fingerprints, if they were taken.
    fingerprints: Path | None = None

    @classmethod
    def from_json(cls, data: Mapping[str, Any], fingerprints: Path | None = None) -> Inventory:
        refuse_newer(data.get("format"), FORMAT, "the inventory")
        fields = {name: data[name] for name in cls.__dataclass_fields__ if name != "fingerprints"}
        fields["distributions"] = {
            entry["name"]: Installed(**entry) for entry in data["distributions"]
        }
        return cls(**fields, fingerprints=fingerprints)

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        del data["fingerprints"]
        # A base's own pip.conf may hold a mirror's password.
        data["installer_settings"]["contents"] = {}
        data["distributions"] = list(data["distributions"].values())
        breaks = [item._asdict() for item in self.breaks]
        return {"format": FORMAT, **data, "protected": self.protected(), "breaks": breaks}

    @property
    def versions(self) -> dict[str, str]:
        return {name: dist.version for name, dist in self.distributions.items()}

    def without(self, names: Collection[str]) -> Inventory:
        return replace(
            self,
            distributions={
                name: dist for name, dist in self.distributions.items() if name not in names
            },
        )

    def protected(self, keep: Iterable[str] = ()) -> dict[str, str]:
        """Each protected name, with the reason."""
        rules, kept = load_policy().probe_rules, dict.fromkeys(keep, "kept by the recipe")
        return {
            name: reason
            for name, dist in self.distributions.items()
            if (reason := protection(name, dist.kind, dist.rocm, rules) or kept.get(name))
        }

    @cached_property
    def breaks(self) -> list[Break]:
        """Requirements that are already unmet."""
        packages = {
            name: (dist.version, dist.requires) for name, dist in self.distributions.items()
        }
        policy = load_policy()
        return find_breaks(
            packages,
            self.markers,
            self.protected(),
            policy.triton_names,
            policy.protected["extras"],
        )

    def require_rocm(self, label: str) -> None:
        torch = self.distributions.get("torch")
        if torch is None:
            hint = "Choose a base that has a ROCm torch, or give the recipe a [torch] table that names an index."
            raise RefusedError(f"{label} has no torch", hint)
        if not self.hip:
            raise RefusedError(
                f"torch {torch.version} in {label} is not a ROCm build", "Choose a ROCm base."
            )

    def require_arch(self, arch: str, label: str) -> None:
        """Refuses only on positive evidence; what cannot be told is left to the checks to report."""
        rules = load_policy().probe_rules
        for name in rules["kernel_libraries"]:
            dist = self.distributions.get(name)
            if dist and covers(dist.targets, arch, rules) is False:
                message = f"{label} has no code for {arch}: its {name} is built for {', '.join(dist.targets or ())}"
                raise RefusedError(
                    message, "Choose one of those with --arch, or another base with --base."
                )

    def fingerprints_of(self, names: Collection[str]) -> Path:
        """A compressed file with the fingerprints of these distributions alone."""
        assert self.fingerprints
        everything = self.fingerprints

        def fill(folder: Path) -> None:
            wanted = False
            with (
                everything.open("rb") as lines,
                gzip.GzipFile(folder / BASE_FINGERPRINTS, "wb", 1, mtime=0) as output,
            ):
                for line in lines:
                    if line.startswith(b'{"name": '):
                        wanted = json.loads(line)["name"] in names
                    if wanted and line.startswith((b'{"name": ', b'["')):
                        output.write(line)

        key = storage.digest(everything, everything.stat().st_mtime_ns, sorted(names))
        return storage.cached_folder("fingerprints", key, fill) / BASE_FINGERPRINTS


#: Sorts before the fingerprints that later steps record.
BASE_FINGERPRINTS = "000-base.jsonl.gz"
