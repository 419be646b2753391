"""Attaches the bill of materials and the check report to an image that was pushed."""

from __future__ import annotations

import json
from collections.abc import Sequence

from rocmimg.engine import Engine
from rocmimg.errors import ServiceError
from rocmimg.image.model import Image
from rocmimg.image.reference import Reference
from rocmimg.image.report import Report
from rocmimg.inspection.environments import ImageEnvironment
from rocmimg.probe.protocol import ProbeCommand
from rocmimg.probe.sbom import SBOM_FILE
from rocmimg.progress import Progress
from rocmimg.registry.client import Client
from rocmimg.registry.referrers import Attachment, attach

SBOM_TYPE = "application/vnd.cyclonedx+json"
REPORT_TYPE = "application/vnd.rocmimg.checks.v1+json"


def attach_documents(
    engine: Engine, image: Image, report: Report, pushed: Sequence[Reference], progress: Progress
) -> None:
    """Attach both to each of these names by digest. The image is usable without, so failure warns.

    The bill is made anew, since an image that is built on one of ours inherits the stored one.
    """
    if not pushed:
        return
    progress.step("Attaching the bill of materials and the check report")
    bill, _ = ImageEnvironment(engine, image, "the image").ask(ProbeCommand.SBOM.value, {})
    attachments = [
        Attachment(SBOM_FILE, SBOM_TYPE, json.dumps(bill, indent=1).encode()),
        Attachment("checks.json", REPORT_TYPE, json.dumps(report.to_json(), indent=1).encode()),
    ]
    for reference in pushed:
        client = Client(reference.registry, progress, pushing=True)
        try:
            for attachment in attachments:
                attach(client, reference, attachment)
        except ServiceError as error:
            progress.warn(f"{reference} is published without its bill and report: {error}")
