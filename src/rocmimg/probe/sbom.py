"""A CycloneDX bill of materials for the Python packages that are really installed."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote

from .dists import headers, installed


def bill_of_materials() -> dict[str, Any]:
    components = []
    for name, dist in sorted(installed().items()):
        purl = f"pkg:pypi/{name}@{quote(dist.version)}"
        component: dict[str, Any] = {
            "type": "library",
            "bom-ref": purl,
            "name": name,
            "version": dist.version,
        }
        component["purl"] = purl
        if licence := headers(dist.source).get("license-expression"):
            component["licenses"] = [{"expression": licence}]
        components.append(component)
    return {"bomFormat": "CycloneDX", "specVersion": "1.5", "version": 1, "components": components}
