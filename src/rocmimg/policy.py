"""The rules in constraints/, loaded."""

from __future__ import annotations

import fnmatch
import functools
import re
from dataclasses import dataclass
from typing import Any

from rocmimg.errors import InputError, nearest
from rocmimg.system.resources import CONSTRAINTS
from rocmimg.system.textfiles import read_toml


@dataclass(frozen=True)
class Policy:
    protected: dict[str, Any]
    cuda: dict[str, Any]
    gfx: dict[str, Any]
    build: dict[str, Any]

    @property
    def triton_names(self) -> list[str]:
        return list(self.protected["triton-names"])

    @functools.cached_property
    def cuda_only(self) -> dict[str, str]:
        """Each CUDA-only name, with what is lost without it."""
        return {
            name + suffix: f"CUDA-only; you lose {entry['loses']}"
            + (f" (on ROCm: {entry['substitute']})" if "substitute" in entry else "")
            for entry in self.cuda["cuda-only"]
            for name in entry["names"]
            for suffix in entry.get("suffixes", [""])
        }

    @functools.cached_property
    def _base_only(self) -> dict[str, str]:
        families = [family for family in self.protected["family"] if not family.get("from-index")]
        return {pattern: family["reason"] for family in families for pattern in family["names"]}

    @property
    def base_only_names(self) -> list[str]:
        return [name for name in self._base_only if "*" not in name]

    def base_only(self, name: str) -> str | None:
        """Why this name must never come from the index, if that is so."""
        return next(
            (why for pattern, why in self._base_only.items() if fnmatch.fnmatchcase(name, pattern)),
            None,
        )

    def arch(self, text: str) -> str:
        """The gfx name for a target or a product, however it is spelled."""
        known = {
            _squash(name): gfx
            for gfx, entry in self.gfx["arch"].items()
            for name in (gfx, *entry["products"])
        }
        target = text.strip().lower().partition(":")[0]
        if found := known.get(_squash(target)):
            return str(found)
        hint = f"Use one of {', '.join(self.gfx['arch'])}, or a product such as MI300X."
        raise InputError(f"unknown arch {text!r}.{nearest(target, known)}", hint)

    @functools.cached_property
    def probe_rules(self) -> dict[str, Any]:
        """The part of the policy that the probe needs."""
        targets = self.gfx["arch"] | self.gfx["generic"]
        return {
            "triton_names": self.triton_names,
            "protected_names": [
                name for family in self.protected["family"] for name in family["names"]
            ],
            "unprotected_paths": self.protected["unprotected-paths"],
            "stray_modules": self.protected["stray-modules"],
            "kernel_libraries": self.protected["kernel-libraries"],
            "cuda_libraries": self.cuda["cuda-libraries"],
            "rocm_libraries": self.cuda["rocm-libraries"],
            "runtime_libraries": self.cuda["runtime-libraries"],
            "cuda_allowed": list(self.cuda["allowed"]),
            "cuda_only": list(self.cuda_only),
            "machines": {str(entry["machine"]): name for name, entry in targets.items()},
            "generic_targets": {
                name: entry["covers"] for name, entry in self.gfx["generic"].items()
            },
        }


def _squash(name: str) -> str:
    return re.sub(r"amd|instinct|radeon|[\s_-]", "", name.lower())


@functools.cache
def load_policy() -> Policy:
    return Policy(
        *(read_toml(CONSTRAINTS / f"{name}.toml") for name in ("protected", "cuda", "gfx", "build"))
    )
