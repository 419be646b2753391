"""Reads the check report that a build left in an image."""

from __future__ import annotations

import json
from typing import Any

from rocmimg.engine import Engine
from rocmimg.errors import InputError
from rocmimg.image.report import Report
from rocmimg.probe.seal import IMAGE_STATE
from rocmimg.system import storage


def read_image_report(engine: Engine, image_id: str) -> Report:
    """What the checks said when the image was built."""

    def read() -> list[Any]:
        files = engine.read_folder(image_id, f"{IMAGE_STATE}/reports")
        try:
            return [json.loads(files[f"{phase}-checks.json"]) for phase in ("stack", "image")]
        except (KeyError, ValueError) as error:
            raise InputError(
                "the image holds no check report", "Build it with `rocmimg build`."
            ) from error

    return Report.from_json(*storage.cached_json("reports", image_id, read))


def note_own_build(image_id: str) -> None:
    (storage.cache_dir("built") / image_id).touch()


def is_own_build(image_id: str) -> bool:
    """Whether this very image came out of our checks, rather than being built on top of one that did."""
    return (storage.cache_dir("built") / image_id).exists()
