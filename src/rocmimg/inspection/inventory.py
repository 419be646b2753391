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

_INVENTORY_FILE = "inventory.json"
_FINGERPRINTS_FILE = "fingerprints.jsonl"


def take_inventory(
    environment: Environment, progress: Progress, fingerprints: Path | None = None
) -> Inventory:
    """Ask the probe what an environment holds.

    An image never changes, so its inventory is cached, and always has fingerprints. In any other
    environment they are taken only if `fingerprints` names a file to write them to.
    """
    rules = load_policy().probe_rules

    def ask(fingerprints_file: Path | None) -> dict[str, Any]:
        progress.step(f"Taking the inventory of {environment.label}")
        request = {"rules": rules, "fingerprints": bool(fingerprints_file)}
        reply = environment.ask("inventory", request, output=fingerprints_file)
        return {"format": FORMAT, **reply.answer}

    if environment.key is None:
        return Inventory.from_json(ask(fingerprints), fingerprints)

    def fill(folder: Path) -> None:
        answer = ask(folder / _FINGERPRINTS_FILE)
        storage.write_text(folder / _INVENTORY_FILE, json.dumps(answer))

    key = storage.digest(FORMAT, environment.key, rules, probe_files(checks=False))
    folder = storage.cached_folder("inventories", key, fill)
    stored = json.loads((folder / _INVENTORY_FILE).read_bytes())
    return Inventory.from_json(stored, folder / _FINGERPRINTS_FILE)
