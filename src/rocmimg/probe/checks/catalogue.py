"""Every check's stable id, where its code is, when a build runs it, and how long it may take."""

from __future__ import annotations

from typing import NamedTuple


class Check(NamedTuple):
    id: str
    function: str
    #: "stack" runs before the project is added, "image" after the last step, "gpu" only on request.
    phase: str
    seconds: int = 600


# The slowest come first in each phase, so that running side by side ends early.
CHECKS = (
    Check("flash-attn-compile", "attention.compiles", "stack"),
    Check("flash-attn-varlen", "attention.keeps_sequences_apart", "stack"),
    Check("flash-attn", "attention.backend_is_usable", "stack"),
    Check("flash-attn-limits", "attention.known_limits", "stack"),
    Check("torch-hip", "stack.torch_is_hip", "stack"),
    Check("triton-compile", "stack.triton_compiles", "stack"),
    Check("triton-host", "stack.triton_host_module_builds", "stack"),
    Check("imports", "imports.modules_import", "image", 3600),
    Check("protected-files", "files.protected_files_unchanged", "image", 3600),
    Check("ownership", "files.one_owner_each", "image"),
    Check("cuda-packages", "binaries.no_cuda_packages", "image"),
    Check("gfx-code", "binaries.code_for_arch", "image"),
    Check("lock", "packages.installed_set_is_locked", "image"),
    Check("requirements", "packages.requirements_hold", "image"),
    Check("shadowing", "imports.nothing_shadowed", "image"),
    Check("seal", "packages.seal_holds", "image"),
    Check("gpu-devices", "gpu.devices_match", "gpu"),
    Check("gpu-matmul", "gpu.matmul", "gpu"),
    Check("gpu-triton", "gpu.triton_launch", "gpu"),
    Check("gpu-compile", "gpu.torch_compile", "gpu"),
    Check("gpu-flash-attn", "gpu.flash_attention", "gpu", 1800),
    Check("gpu-rccl", "gpu.all_reduce", "gpu"),
    Check("gpu-imports", "imports.gpu_modules_import", "gpu", 3600),
)
#: Reported by `imports`, which has the loaded libraries at hand.
HIP_RUNTIME = "hip-runtime"
IDS = (*(check.id for check in CHECKS), HIP_RUNTIME)
