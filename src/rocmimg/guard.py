"""Seals the Python environment at hand, and takes the seal out again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rocmimg.image.inventory import BASE_FINGERPRINTS, Inventory
from rocmimg.inspection.inventory import take_inventory
from rocmimg.policy import load_policy
from rocmimg.probe.checks.model import Expected
from rocmimg.probe.checks.runner import EXPECTED
from rocmimg.probe.vocabulary import InstallKind, Protection
from rocmimg.progress import Progress
from rocmimg.render import expectations
from rocmimg.seal.constraints import constraints_text
from rocmimg.seal.files import make_seal
from rocmimg.system import storage
from rocmimg.system.probe_runner import Environment
from rocmimg.verify import expected_of_base


def _protected_here(inventory: Inventory, keep: Sequence[str]) -> list[str]:
    """The project being worked on is editable too, but is not the base's."""
    here = Path.cwd()
    dists = inventory.distributions
    ours = [
        name
        for name, dist in dists.items()
        if dist.kind is InstallKind.EDITABLE
        and here.name
        and Path(dist.location).is_relative_to(here)
    ]
    return [
        name
        for name, why in inventory.protected(keep).items()
        if name not in ours or why is not Protection.EDITABLE or name in keep
    ]


def constraints_for(
    environment: Environment, keep: Sequence[str] = (), progress: Progress | None = None
) -> str:
    inventory = take_inventory(environment, progress or Progress())
    inventory.require_rocm(environment.label)
    protected = inventory.protected(keep) if environment.key else _protected_here(inventory, keep)
    return constraints_text(inventory.versions, protected)


@dataclass(frozen=True)
class Sealed:
    """What `guard` did."""

    #: The version of each protected package.
    protected: dict[str, str]
    #: The settings files that it wrote.
    files: list[str]


def guard(
    environment: Environment, keep: Sequence[str] = (), progress: Progress | None = None
) -> Sealed | None:
    """Seal an environment, and fingerprint it for `check`.

    One that is already guarded is left as it is, and gives None: fingerprinting it again would accept whatever has been
    overwritten since.
    """
    is_guarded, _ = environment.ask("is-guarded", {})
    if is_guarded:
        return None
    progress = progress or Progress()
    with storage.scratch() as folder:
        inventory = take_inventory(environment, progress, folder / "fingerprints")
        inventory.require_rocm(environment.label)
        protected = _protected_here(inventory, keep)
        state = Path(inventory.prefix, "share", "rocmimg")
        seal = make_seal(inventory, inventory.versions, protected, state)
        expected = Expected(
            rules=load_policy().probe_rules,
            seal=seal.expected,
            **expected_of_base(inventory, protected),
        )
        files = seal.files | {
            str(state / EXPECTED): expectations.stored(expected, inventory).decode()
        }
        environment.ask(
            "guard", {"files": files}, {BASE_FINGERPRINTS: inventory.fingerprints_of(protected)}
        )
    return Sealed({name: inventory.versions[name] for name in protected}, list(seal.files))


def unguard(environment: Environment) -> tuple[bool, list[str]]:
    """Whether there was a seal to remove, and where copies of files that were edited since have been kept."""
    answer, _ = environment.ask("unguard", {})
    return answer["guarded"], answer["kept"]
