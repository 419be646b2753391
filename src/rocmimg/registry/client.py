"""Reads an OCI registry: tags, manifests and configurations, but never a layer."""

from __future__ import annotations

import contextlib
import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from rocmimg.errors import ServiceError
from rocmimg.image.reference import Reference
from rocmimg.progress import Progress, Unrepeated
from rocmimg.registry.transport import Transport

INDEXES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
MANIFESTS = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
# Without all four, some registries report an existing image as unknown.
_ACCEPT = {"Accept": ", ".join((*INDEXES, *MANIFESTS))}
CONFIGS = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
)
PLATFORM = ("linux", "amd64")
MOST_PAGES = 1000


class NotAnImageError(ServiceError):
    """A tag holds something else: a build cache, a chart, or an image for another platform."""


@dataclass(frozen=True)
class Manifest:
    digest: str
    media_type: str
    body: bytes
    fields: dict[str, Any]


@dataclass(frozen=True)
class RemoteImage:
    #: What the name resolves to: the index, if there is one.
    digest: str
    #: Compressed.
    layer_sizes: list[int]
    labels: dict[str, str]
    created: str | None


class Client:
    def __init__(
        self, registry: str, progress: Progress | None = None, pushing: bool = False
    ) -> None:
        self.transport = Transport(registry, pushing)
        self.progress = Unrepeated(progress or Progress())

    def _announce(self, reference: Reference) -> None:
        self.progress.step(f"Asking the registry about {reference.name}")

    def _garbled(self, what: str) -> ServiceError:
        return ServiceError(
            f"{self.transport.registry} sent {what}",
            "Try again; if it persists, suspect a proxy or the registry.",
        )

    def _parsed(self, body: bytes, *claimed: str | None) -> tuple[str, dict[str, Any]]:
        digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
        if wrong := [claim for claim in claimed if claim and claim != digest]:
            raise self._garbled(f"{digest} in place of {wrong[0]}")
        try:
            return digest, dict(json.loads(body))
        except (ValueError, TypeError) as error:
            raise self._garbled("something that is not a JSON object") from error

    @staticmethod
    def _path(reference: Reference) -> str:
        return (
            f"/v2/{reference.repository}/manifests/{reference.digest or reference.tag or 'latest'}"
        )

    def digest(self, reference: Reference) -> str | None:
        """By HEAD where possible, which Docker Hub does not count against the pull limit."""
        self._announce(reference)
        response = self.transport.request("HEAD", self._path(reference), _ACCEPT)
        if response is None or "Docker-Content-Digest" in response.headers:
            return None if response is None else response.headers["Docker-Content-Digest"]
        manifest = self.manifest(reference)
        return manifest.digest if manifest else None

    def manifest(self, reference: Reference) -> Manifest | None:
        self._announce(reference)
        response = self.transport.request("GET", self._path(reference), _ACCEPT)
        if response is None:
            return None
        digest, fields = self._parsed(
            response.content, reference.digest, response.headers.get("Docker-Content-Digest")
        )
        media_type = response.headers.get("Content-Type", "").partition(";")[0].strip()
        if media_type.startswith("application/vnd.") and media_type not in (*INDEXES, *MANIFESTS):
            raise NotAnImageError(
                f"{reference} is not an image that we can read, but {media_type}", "Check the name."
            )
        if (
            media_type not in (*INDEXES, *MANIFESTS)
            or fields.get("mediaType", media_type) != media_type
        ):
            raise self._garbled(f"{fields.get('mediaType', 'a body')} as {media_type}")
        return Manifest(digest, media_type, response.content, fields)

    def image(self, reference: Reference) -> RemoteImage | None:
        top = manifest = self.manifest(reference)
        if top is None:
            return None
        try:
            if top.media_type in INDEXES:  # its unknown/unknown entries are attestations
                platforms = {
                    (e.get("platform", {}).get("os"), e.get("platform", {}).get("architecture")): e[
                        "digest"
                    ]
                    for e in reversed(top.fields["manifests"])
                }
                if PLATFORM not in platforms:
                    raise NotAnImageError(
                        f"{reference} has no image for {'/'.join(PLATFORM)}", "Check the name."
                    )
                manifest = self.manifest(reference.at(platforms[PLATFORM]))
            fields = manifest.fields if manifest else {}
            if (kind := fields["config"].get("mediaType", CONFIGS[0])) not in CONFIGS:
                raise NotAnImageError(f"{reference} is not an image, but {kind}", "Check the name.")
            blob = self.transport.request(
                "GET", f"/v2/{reference.repository}/blobs/{fields['config']['digest']}"
            )
            _, config = self._parsed(blob.content if blob else b"", fields["config"]["digest"])
            labels = (config.get("config") or {}).get("Labels") or {}
            return RemoteImage(
                top.digest,
                [int(layer["size"]) for layer in fields["layers"]],
                labels,
                config.get("created"),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise self._garbled(f"an incomplete manifest for {reference}") from error

    def tags(self, reference: Reference) -> list[str]:
        self._announce(reference)
        found: set[str] = set()
        path: str | None = f"/v2/{reference.repository}/tags/list"
        for _ in range(MOST_PAGES):
            response = self.transport.request("GET", path) if path else None
            if response is None:
                # Signatures and attestations hang on tags of this form.
                return sorted(tag for tag in found if not tag.startswith("sha256-"))
            found.update(self._parsed(response.content)[1].get("tags") or [])
            path = response.links.get("next", {}).get("url")
        raise self._garbled(f"more than {MOST_PAGES} pages of tags")

    def require_push_access(self, reference: Reference) -> None:
        """Raise AccessError unless the registry lets us begin an upload. Nothing is uploaded."""
        begun = self.transport.request("POST", f"/v2/{reference.repository}/blobs/uploads/")
        if begun is not None and "Location" in begun.headers:
            with contextlib.suppress(
                ServiceError
            ):  # not every registry can cancel one; then it expires
                self.transport.request("DELETE", begun.headers["Location"])

    def point(self, tag: Reference, digest: str) -> None:
        """Move a tag to an image that the same repository already has."""
        if self.digest(tag) == digest:
            return
        manifest = self.manifest(tag.at(digest))
        path = self._path(replace(tag, digest=None))
        if (
            manifest is None
            or self.transport.request(
                "PUT", path, {"Content-Type": manifest.media_type}, manifest.body
            )
            is None
        ):
            raise self._garbled(f"no answer when asked to move {tag}")
