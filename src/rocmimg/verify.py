"""Checks a finished image, or the environment at hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rocmimg.engine import Engine
from rocmimg.image import labels
from rocmimg.image.inventory import BASE_FINGERPRINTS, Inventory
from rocmimg.image.report import Report
from rocmimg.inspection.base import environment_of, find_or_pull
from rocmimg.inspection.environments import ImageEnvironment
from rocmimg.inspection.inventory import take_inventory
from rocmimg.launch.devices import device_flags, launch_warnings, require_gpus
from rocmimg.launch.host import Host
from rocmimg.policy import load_policy
from rocmimg.progress import Progress
from rocmimg.system.probe_runner import Environment


def expected_of_base(base: Inventory, protected: Sequence[str]) -> dict[str, Any]:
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
    given: dict[str, Any] = {
        "rules": policy.probe_rules,
        "imports": list(imports),
        "skip": list(skip),
    }
    given |= {
        name: value
        for name, value in {"arch": arch and policy.arch(arch), "notice": notice}.items()
        if value
    }
    if base:
        given |= expected_of_base(base, list(base.protected()))
        files[BASE_FINGERPRINTS] = base.fingerprints_of(base.distributions)
    request = {
        "expected": given,
        "phases": ["stack", "image", *["gpu"] * gpu],
        "fallback_arch": _arch_at_hand(),
    }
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
    return run_checks(
        environment, arch=arch, base=inventory, gpu=gpu, imports=imports, skip=skip, notice=notice
    )
