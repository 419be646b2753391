"""Checks a finished image, or the environment at hand, and seals the latter."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rocmimg import labels, storage
from rocmimg.build import expectations
from rocmimg.build.base import environment_of, find_or_pull
from rocmimg.engine import Engine
from rocmimg.environments import Environment, ImageEnvironment
from rocmimg.inventory import BASE_FINGERPRINTS, Inventory, take_inventory
from rocmimg.launch.devices import device_flags, launch_warnings, require_gpus
from rocmimg.launch.host import Host
from rocmimg.plan.constraints import constraints_text
from rocmimg.plan.seal import make_seal
from rocmimg.policy import load_policy
from rocmimg.probe.checks.model import Expected
from rocmimg.probe.checks.runner import EXPECTED
from rocmimg.progress import Progress
from rocmimg.report import Report


def _from_base(base: Inventory, protected: Sequence[str]) -> dict[str, Any]:
    breaks = [[item.package, item.needs] for item in base.breaks]
    return {"base": base.versions, "protected": list(protected), "inherited_breaks": breaks}


def _arch_at_hand() -> str | None:
    archs = {gpu.arch for gpu in Host().gpus}
    return archs.pop() if len(archs) == 1 else None


def run_checks(
    environment: Environment,
    *,
    arch: str | None = None,
    base: Inventory | None = None,
    gpu: bool = False,
    imports: Sequence[str] = (),
    skip: Sequence[str] = (),
    notice: str | None = None,
) -> Report:
    """Whatever is not given is taken from what the build or `guard` left in the environment."""
    policy, files = load_policy(), {}
    given: dict[str, Any] = {"rules": policy.probe_rules, "imports": list(imports), "skip": list(skip)}
    given |= {name: value for name, value in {"arch": arch and policy.arch(arch), "notice": notice}.items() if value}
    if base:
        given |= _from_base(base, list(base.protected()))
        files[BASE_FINGERPRINTS] = base.fingerprints_of(base.distributions)
    request = {"expected": given, "phases": ["stack", "image", *["gpu"] * gpu], "fallback_arch": _arch_at_hand()}
    return Report.from_json(environment.ask("verify", request, files)[0])


def verify_image(
    engine: Engine,
    name: str,
    *,
    arch: str | None = None,
    base: str | None = None,
    gpu: bool = False,
    imports: Sequence[str] = (),
    skip: Sequence[str] = (),
    progress: Progress | None = None,
) -> Report:
    progress, options = progress or Progress(), []
    arch = load_policy().arch(arch) if arch else None
    if gpu:
        require_gpus(host := Host())
        facts = engine.read_facts()
        options = [*device_flags(host, facts), "--ipc=host"]
        for warning in launch_warnings(host, facts, options):
            progress.warn(warning)
    image, inventory = find_or_pull(engine, name, progress), None
    if base:
        inventory = take_inventory(environment_of(engine, base, progress), progress)
    progress.step(f"Checking {name}")
    # As the image's own user, since that is who will import these packages.
    environment = ImageEnvironment(engine, image, name, options)
    notice = image.labels.get(labels.NOTICE)
    return run_checks(environment, arch=arch, base=inventory, gpu=gpu, imports=imports, skip=skip, notice=notice)


def _protected_here(inventory: Inventory, keep: Sequence[str]) -> list[str]:
    """The project being worked on is editable too, but is not the base's."""
    here = Path.cwd()
    dists = inventory.distributions
    ours = [
        name
        for name, dist in dists.items()
        if dist.kind == "editable" and here.name and Path(dist.location).is_relative_to(here)
    ]
    return [
        name
        for name, why in inventory.protected(keep).items()
        if name not in ours or why != "installed editable" or name in keep
    ]


def constraints_for(environment: Environment, keep: Sequence[str] = (), progress: Progress | None = None) -> str:
    inventory = take_inventory(environment, progress or Progress())
    inventory.require_rocm(environment.label)
    protected = inventory.protected(keep) if environment.key else _protected_here(inventory, keep)
    return constraints_text(inventory.versions, protected)


def guard(
    environment: Environment, keep: Sequence[str] = (), progress: Progress | None = None
) -> tuple[dict[str, str], list[str]]:
    """Seal an environment and fingerprint it for `check`. Returns the protected versions and the files written."""
    progress = progress or Progress()
    with storage.scratch() as folder:
        inventory = take_inventory(environment, progress, folder / "fingerprints")
        inventory.require_rocm(environment.label)
        protected = _protected_here(inventory, keep)
        state = Path(inventory.prefix, "share", "rocmimg")
        seal = make_seal(inventory, inventory.versions, protected, state)
        expected = Expected(rules=load_policy().probe_rules, seal=seal.expected, **_from_base(inventory, protected))
        files = seal.files | {str(state / EXPECTED): expectations.stored(expected, inventory).decode()}
        environment.ask("guard", {"files": files}, {BASE_FINGERPRINTS: inventory.fingerprints_of(protected)})
    return {name: inventory.versions[name] for name in protected}, list(seal.files)


def is_guarded(environment: Environment) -> bool:
    return bool(environment.ask("is-guarded", {})[0])


def unguard(environment: Environment) -> tuple[bool, list[str]]:
    """Whether there was a seal to remove, and where copies of files that were edited since have been kept."""
    answer, _ = environment.ask("unguard", {})
    return answer["guarded"], answer["kept"]
