"""A CycloneDX bill of materials for the Python packages that are really installed."""

from __future__ import annotations

from urllib.parse import quote

from .dists import Dist, headers, installed


def bill_of_materials() -> dict[str, object]:
    """Return the CycloneDX document for this environment, ready to be written as JSON."""
    dists = installed()
    components = [_component(dists[name]) for name in sorted(dists)]
    return {"bomFormat": "CycloneDX", "specVersion": "1.5", "version": 1, "components": components}


def _component(dist: Dist) -> dict[str, object]:
    package_url = f"pkg:pypi/{dist.name}@{quote(dist.version)}"
    component: dict[str, object] = {
        "type": "library",
        "bom-ref": package_url,
        "name": dist.name,
        "version": dist.version,
        "purl": package_url,
    }
    if licence := headers(dist.source).get("license-expression"):
        component["licenses"] = [{"expression": licence}]
    return component
