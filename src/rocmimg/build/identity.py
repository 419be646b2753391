"""What identifies an image: its tags, its labels, and the hash behind the immutable tag.

That hash can be had without the base's layers, so a published image is never rebuilt.
"""

from __future__ import annotations

import json
from pathlib import Path

from rocmimg import __version__
from rocmimg.build.locks import Locks
from rocmimg.build.order import Order
from rocmimg.build.planning import Planned
from rocmimg.errors import InputError
from rocmimg.image import labels
from rocmimg.image.names import local_name, published_names
from rocmimg.image.reference import Reference
from rocmimg.plan.lock import Lock
from rocmimg.plan.planner import project_tree
from rocmimg.progress import Progress
from rocmimg.recipe.model import Recipe, Source
from rocmimg.secrets import without_credentials
from rocmimg.sources import git
from rocmimg.sources.fetch import Fetcher
from rocmimg.sources.tree import Tree
from rocmimg.system import storage
from rocmimg.system.probe_runner import probe_files
from rocmimg.system.resources import CONSTRAINTS, TEMPLATES

_NOT_OF_THE_IMAGE = {"description", "tested", "base", "arch", "reset", "extends"}
_ADDRESSES = ("git", "rev", "path", "url", "sha256", "index")


def tags(order: Order, inputs: str) -> list[str]:
    """Return the names for a built image: the user's or the local one, then the registry's."""
    options = order.options
    name = order.recipe.name
    names = list(options.tags) or [local_name(name, order.arch)]
    if options.registry:
        immutable, moving = published_names(options.registry, name, order.arch, inputs)
        names.append(str(immutable))
        if not options.no_moving_tag:
            names.append(str(moving))
    return names


def image_labels(planned: Planned, inputs: str) -> dict[str, str]:
    """Return the labels that the Dockerfile sets."""
    plan = planned.plan
    recipe = planned.order.recipe
    assert recipe.source
    address = recipe.source.git or recipe.source.url or ""
    if ":" not in address:  # a path on this machine
        address = ""
    launch = recipe.model_dump(
        mode="json", include={"run", "smoke"}, exclude_defaults=True, by_alias=True
    )
    return {
        labels.FORMAT: str(labels.FORMAT_VERSION),
        labels.NAME: recipe.name,
        labels.ARCH: plan.arch,
        labels.INPUTS: inputs,
        labels.VERSIONS: json.dumps({name: plan.versions[name] for name in plan.protected}),
        labels.LAUNCH: json.dumps(launch),
        labels.SKIPPED: ",".join(recipe.skip_checks),
        # Only the finished checks can tell; `build` sets it, and plain `docker build` cannot.
        labels.NOT_CHECKED: "unknown",
        "io.rocmimg.version": __version__,
        "org.opencontainers.image.title": recipe.name,
        # Empty rather than absent, or the base's own would show through.
        "org.opencontainers.image.source": without_credentials(address),
        "org.opencontainers.image.revision": _revision_of(plan.source) or "",
        "org.opencontainers.image.base.name": str(Reference.parse(planned.base.name)),
        "org.opencontainers.image.base.digest": planned.base.digest or "",
    }


def inputs_before_planning(locks: Locks, base: str, progress: Progress) -> str:
    """Return the hash of a repeatable order, on the base with this digest or id."""
    order = locks.order
    fetcher = Fetcher(order.settings, progress, locks.previous.sources if locks.previous else {})
    return inputs_digest(order.recipe, order.arch, base, fetcher, locks.committed)


def planned_inputs(planned: Planned, progress: Progress) -> str:
    """Return the hash of a plan.

    It equals `inputs_before_planning`, unless the plan holds what could not be known then.
    """
    order = planned.order
    fetcher = Fetcher(order.settings, progress, planned.plan.lock.sources)
    base = planned.base.digest or planned.base.image.id
    return inputs_digest(order.recipe, order.arch, base, fetcher, _lock_to_hash(planned))


def _lock_to_hash(planned: Planned) -> Lock | None:
    """Return the lock, unless the recipe and its date alone settle all that is in it."""
    locks = planned.locks
    plan = planned.plan
    if locks.committed == plan.lock:
        return locks.committed
    if locks.committed or not locks.is_repeatable:
        return plan.lock
    payloads = [entry.package.payload for entry in plan.needs.direct.values()]
    commits = [tree.revision for tree in payloads if isinstance(tree, Tree)]
    follows_a_branch = any(
        pin in commits and not name.endswith(pin) for name, pin in plan.lock.sources.items()
    )
    return plan.lock if follows_a_branch else None


def inputs_digest(recipe: Recipe, arch: str, base: str, fetcher: Fetcher, lock: Lock | None) -> str:
    """Hash all that goes into an image, on the base with the digest or id `base`.

    Paths count by their contents, so every checkout gives the same hash.
    """
    table = recipe.model_dump(mode="json", exclude=_NOT_OF_THE_IMAGE)
    assert recipe.source
    sources = [recipe.source, *recipe.components]
    entries = [table["source"], *table["components"]]
    for source, entry in zip(sources, entries, strict=True):
        entry.update(dict.fromkeys(_ADDRESSES), content=_content(source, recipe, fetcher))
    if recipe.template:
        table["template"] = _file_digest(Path(recipe.template))
    for patch in table["patches"]:
        if patch["file"]:
            patch["file"] = _file_digest(Path(patch["file"]))
    if recipe.torch:
        table["torch"]["index"] = without_credentials(recipe.torch.index)
    shipped = {}
    for folder in (TEMPLATES, CONSTRAINTS):
        for path in folder.rglob("*.*"):
            shipped[str(path.relative_to(folder))] = _file_digest(path)
    probe = probe_files(checks=True)
    return storage.digest(table, arch, base, shipped, probe, __version__, lock and lock.dumps())


def _content(source: Source, recipe: Recipe, fetcher: Fetcher) -> str:
    if source.git:
        return fetcher.commit(source.git, str(source.rev))
    if source.pypi or not (source.path or source.url):
        # A release never changes, and the project's source already counts.
        return without_credentials(getattr(source, "index", None) or "")
    if source.sha256:
        return source.sha256
    payload = fetcher.fetch_address(source)
    if not isinstance(payload, Tree):
        return _file_digest(payload)
    if source is recipe.source:
        return project_tree(payload, recipe).digest
    return payload.digest


def _file_digest(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path} does not exist", "Correct its path in the recipe.")
    return storage.file_digest(path)


def _revision_of(source: Tree | Path) -> str | None:
    if not isinstance(source, Tree):
        return None
    if source.live:
        return git.head(source.root)
    return source.revision
