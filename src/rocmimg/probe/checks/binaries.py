"""Checks that read GPU evidence out of ELF headers."""

from __future__ import annotations

from ..dists import Dist, installed
from ..evidence import covers, gather, kernel_targets
from ..vocabulary import Status
from .model import NO_ARCH, Expected, Result, some


def no_cuda_packages(expected: Expected) -> Result:
    rules, problems, tolerated = expected.rules, [], []
    added = [
        dist
        for dist in installed().values()
        if expected.is_added(dist) and dist.name not in rules["cuda_allowed"]
    ]
    for dist in added:
        evidence = gather(dist.files(), rules)
        if evidence.rocm or not (evidence.cuda or dist.name in rules["cuda_only"]):
            continue
        if dist.name in expected.allow_cuda:
            tolerated.append(f"{dist} ({expected.allow_cuda[dist.name]})")
        else:
            problems.append(
                f"{dist} ({evidence.cuda[0] if evidence.cuda else 'listed as CUDA-only'})"
            )
    if problems:
        fix = "Use `drop` or a ROCm build as a component; use `allow-cuda` if its GPU code never runs."
        return Result(Status.FAILED, f"CUDA-only: {some(problems, 10)}. {fix}")
    if tolerated:
        return Result(Status.WARNING, f"CUDA-only, allowed by the recipe: {some(tolerated, 10)}")
    return Result(
        Status.PASSED,
        f"none of {len(added)} {'installed' if expected.base is None else 'added'} packages is CUDA-only",
    )


def target_sets(dist: Dist, names: list[str], expected: Expected) -> dict[str, list[str] | None]:
    """Each piece of a package that has to hold code for the arch, with its targets."""
    evidence = gather(dist.files(), expected.rules)
    if dist.name not in expected.built:
        if dist.name == "torch" or evidence.bundles:
            return {str(dist): kernel_targets(dist, evidence, names, expected.rules)}
        return {}
    pieces = {
        f"{path} of {dist}": sorted(found) if found else None
        for path, found in evidence.bundles.items()
    }
    # Stand-alone code objects come one to a target, so they count together.
    return pieces | (
        {f"the code objects of {dist}": sorted(evidence.loose)} if evidence.loose else {}
    )


def judge_targets(pieces: dict[str, list[str] | None], arch: str, expected: Expected) -> Result:
    verdicts = {piece: covers(targets, arch, expected.rules) for piece, targets in pieces.items()}
    lacking = [
        f"{piece} has {some(pieces[piece] or (), 20)}"
        for piece, ok in verdicts.items()
        if ok is False
    ]
    if lacking:
        fix = "Choose a base for that arch, or make the package's build honour PYTORCH_ROCM_ARCH."
        return Result(Status.FAILED, f"no code for {arch}: {some(lacking, separator='; ')}. {fix}")
    if unknown := [piece for piece, ok in verdicts.items() if ok is None]:
        return Result(Status.NOT_CHECKED, f"cannot tell which targets these hold: {some(unknown)}")
    return Result(Status.PASSED, f"{arch} code is in {some(pieces)}")


def code_for_arch(expected: Expected) -> Result:
    if not expected.arch:
        return NO_ARCH
    dists, pieces = installed(), {}
    for name, dist in dists.items():
        if name in expected.rules["kernel_libraries"] or name in expected.built:
            pieces.update(target_sets(dist, list(dists), expected))
    if not pieces:
        return Result(Status.FAILED, "torch is not installed; start from a ROCm base that has it")
    return judge_targets(pieces, expected.arch, expected)
