"""The GPUs of this machine, and which of them this process may use."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from rocmimg.errors import InputError

ROCR_MASK, HIP_MASK = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpu:
    arch: str
    #: Its /dev/dri/renderD* node.
    device: str
    uuid: str


def gfx_name(version: int) -> str:
    """90010 is gfx90a: the major in decimal, then the minor and the step in hex."""
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"


@dataclass(frozen=True)
class Host:
    #: Where /sys and /dev are read. Another root serves a CLI that runs in a container with the host mounted.
    root: Path = field(default_factory=lambda: Path(os.environ.get("ROCMIMG_HOST_ROOT", "/")))
    env: Mapping[str, str] = field(default_factory=lambda: os.environ)

    def path(self, absolute: str) -> Path:
        return self.root / absolute.lstrip("/")

    @cached_property
    def _topology(self) -> list[Gpu | None]:
        """Every GPU in the runtime's order, with None for one that this process is kept from."""
        found: list[Gpu | None] = []
        nodes = self.path("/sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
        for node in sorted(nodes, key=lambda path: int(path.name)):
            try:
                text = (node / "properties").read_text()
            except OSError:  # how the driver answers for a GPU outside our device cgroup
                found.append(None)
                continue
            values = {key: int(value) for key, value in re.findall(r"(?m)^(\w+) (\d+)$", text)}
            if values.get("gfx_target_version"):  # zero is a CPU
                device = f"/dev/dri/renderD{values.get('drm_render_minor', 0)}"
                gpu = Gpu(
                    gfx_name(values["gfx_target_version"]),
                    device,
                    f"GPU-{values.get('unique_id', 0):016x}",
                )
                found.append(None if self._is_withheld(device) else gpu)
        return found

    def _is_withheld(self, device: str) -> bool:
        """Whether a device cgroup forbids this render node, or our own container was given others and not this one."""
        try:
            os.close(os.open(self.path(device), os.O_RDONLY))
        except FileNotFoundError:
            return any(self.path("/dev/dri").glob("renderD*"))
        except OSError as error:
            return (
                error.errno == errno.EPERM
            )  # EACCES is only a group that we lack, and the engine may not
        return False

    @property
    def gpus(self) -> list[Gpu]:
        """Those that this process may use, which are all that the runtime counts. A partitioned card is several."""
        return [gpu for gpu in self._topology if gpu]

    @property
    def withheld(self) -> int:
        """How many more GPUs the machine has, which a scheduler keeps for others."""
        return self._topology.count(None)

    def visible(self, choice: str | None = None) -> list[Gpu]:
        """Each mask counts within the one before it: the scheduler's, then HIP's, then the user's `choice`."""
        gpus = self.gpus
        hip = HIP_MASK if HIP_MASK in self.env or ROCR_MASK in self.env else "CUDA_VISIBLE_DEVICES"
        for name, mask in (
            (ROCR_MASK, self.env.get(ROCR_MASK)),
            (hip, self.env.get(hip)),
            ("--gpus", choice),
        ):
            if mask is not None and mask != "all":
                gpus = _select(gpus, name, mask)
        return gpus

    def arch(self, choice: str | None = None) -> str | None:
        """None without a GPU."""
        archs = sorted({gpu.arch for gpu in self.visible(choice)}) if self.gpus else []
        if len(archs) > 1:
            raise InputError(
                f"this machine has GPUs of several archs: {', '.join(archs)}",
                "Pass --arch, or choose GPUs of one arch with --gpus.",
            )
        return archs[0] if archs else None

    def groups(self, devices: Sequence[str]) -> list[int]:
        """As numbers: `render` is another number in the image, or is missing there."""
        return sorted(
            {
                self.path(device).stat().st_gid
                for device in devices
                if self.path(device).is_char_device() or self.path(device).is_file()
            }
        )


def _select(gpus: list[Gpu], name: str, mask: str) -> list[Gpu]:
    known = {str(index): gpu for index, gpu in enumerate(gpus)} | {gpu.uuid: gpu for gpu in gpus}
    entries = [entry.strip() for entry in mask.split(",") if entry.strip() not in ("", "-1")]
    if unknown := [entry for entry in entries if entry not in known]:
        hint = f"Indexes start at 0, and count within {ROCR_MASK} when that is set."
        raise InputError(
            f"{name} names GPU {unknown[0]}, but there are {len(gpus)} to choose from", hint
        )
    return [known[entry] for entry in dict.fromkeys(entries)]
