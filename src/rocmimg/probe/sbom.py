"""A CycloneDX bill of materials for the Python and Debian packages that are really installed."""

from __future__ import annotations

import hashlib
import json
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .dists import Dist, headers, installed
from .seal import IMAGE_STATE

SBOM_FILE = "sbom.cdx.json"
#: The property that says what a component's hashes are of.
_HASH_OF = "rocmimg:hash-of"
#: A longer `License` field is the licence's whole text.
_LONGEST_LICENCE_NAME = 80

Component = dict[str, Any]


def bill_of_materials() -> dict[str, object]:
    """Return the CycloneDX document for this environment, ready to be written as JSON."""
    dists = installed()
    locked = _locked_hashes()
    components = [_python_component(dists[name], locked) for name in sorted(dists)]
    components += _debian_components()
    return {"bomFormat": "CycloneDX", "specVersion": "1.5", "version": 1, "components": components}


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _component(name: str, version: str, package_url: str) -> Component:
    return {
        "type": "library",
        "bom-ref": package_url,
        "name": name,
        "version": version,
        "purl": package_url,
    }


def _add_hashes(component: Component, archives: Sequence[str], file_list: Path) -> None:
    """Add the hashes of what was installed from, or else that of the package's list of hashes."""
    kind = "archive"
    if not archives and file_list.is_file():
        kind = file_list.name.rpartition(".")[2]
        archives = [hashlib.sha256(file_list.read_bytes()).hexdigest()]
    if archives:
        component["hashes"] = [{"alg": "SHA-256", "content": digest} for digest in archives]
        component["properties"] = [{"name": _HASH_OF, "value": kind}]


def _named(licences: Sequence[str]) -> list[object]:
    return [{"license": {"name": name}} for name in dict.fromkeys(licences)]


def _locked_hashes() -> dict[tuple[str, str], list[str]]:
    lock = json.loads(_text(IMAGE_STATE / "lock.json") or "{}")
    hashes = {}
    for resolution in (lock.get("torch", {}), lock.get("resolution", {})):
        for package in resolution.get("packages", []):
            hashes[package["name"], package["version"]] = package["hashes"]
    return hashes


def _python_component(dist: Dist, locked: dict[tuple[str, str], list[str]]) -> Component:
    component = _component(dist.name, dist.version, f"pkg:pypi/{dist.name}@{quote(dist.version)}")
    _add_hashes(component, locked.get((dist.name, dist.version), []), Path(dist.info, "RECORD"))
    fields = headers(dist.source)
    metadata = dist.source.read_text("METADATA") or dist.source.read_text("PKG-INFO") or ""
    classified = re.findall(r"(?m)^Classifier: License :: (?:.+ :: )?(.+?)\r?$", metadata)
    stated = fields.get("license", "UNKNOWN")
    if expression := fields.get("license-expression"):
        component["licenses"] = [{"expression": expression}]
    elif classified:
        component["licenses"] = _named(classified)
    elif stated not in ("", "UNKNOWN") and len(stated) <= _LONGEST_LICENCE_NAME:
        component["licenses"] = _named([stated])
    return component


def _debian_components() -> Iterator[Component]:
    dpkg = Path("/var/lib/dpkg")
    for paragraph in _text(dpkg / "status").split("\n\n"):
        fields = dict(re.findall(r"(?m)^([\w-]+): (.*)", paragraph))
        if not fields.get("Status", "").endswith(" installed"):
            continue
        name = fields["Package"]
        version = fields["Version"]
        processor = fields.get("Architecture", "all")
        package_url = f"pkg:deb/{_vendor()}/{quote(name)}@{quote(version)}?arch={processor}"
        component = _component(name, version, package_url)
        file_list = dpkg / f"info/{name}:{processor}.md5sums"
        if not file_list.exists():
            file_list = dpkg / f"info/{name}.md5sums"
        _add_hashes(component, [], file_list)
        notice = _text(Path(f"/usr/share/doc/{name}/copyright"))
        licences = re.findall(r"(?m)^License: *(\S.*?)\s*$", notice)
        # An older notice is prose, which points at the texts that Debian ships.
        licences = licences or re.findall(r"/common-licenses/([\w.+-]*\w)", notice)
        if licences:
            component["licenses"] = _named(licences)
        yield component


def _vendor() -> str:
    try:
        return platform.freedesktop_os_release()["ID"]
    except OSError:
        return "debian"
