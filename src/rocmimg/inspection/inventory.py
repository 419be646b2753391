"""Takes the inventory of an image or an environment."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from rocmimg.image.inventory import FORMAT, Inventory
from rocmimg.policy import load_policy
from rocmimg.progress import Progress
from rocmimg.system import storage
from rocmimg.system.probe_runner import Environment, probe_files


def take_inventory(
    environment: Environment, progress: Progress, fingerprints: Path | None = None
) -> Inventory:
    """An image's is cached, always with fingerprints. Elsewhere they are taken only if given a file to go to."""
    rules = load_policy().probe_rules

    def ask(output: Path | None) -> dict[str, Any]:
        progress.step(f"Taking the inventory of {environment.label}")
        answer, _ = environment.ask(
            "inventory", {"rules": rules, "fingerprints": bool(output)}, output=output
        )
        return {"format": FORMAT, **answer}

    if environment.key is None:
        return Inventory.from_json(ask(fingerprints), fingerprints)

    def fill(folder: Path) -> None:
        storage.write_text(
            folder / "inventory.json", json.dumps(ask(folder / "fingerprints.jsonl"))
        )

    key = storage.digest(FORMAT, environment.key, rules, probe_files(checks=False))
    folder = storage.cached_folder("inventories", key, fill)
    return Inventory.from_json(
        json.loads((folder / "inventory.json").read_bytes()), folder / "fingerprints.jsonl"
    )
