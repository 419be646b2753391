"""Reads why an import or a rehearsal failed, and judges that by what the untouched base does.

An image is refused only for harm that the build did, or on evidence that no GPU would change.
docs/checks.md has the table.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..shared.check_model import MAX_ERROR_LENGTH, Expected, Result, first_few, top_level
from ..shared.dists import Dist, installed
from ..shared.protocol import Status
from ..shared.targets import ProbeRules
from .advice import next_step
from .binaries import why_cuda_only
from .process import ChildExit
from .suspects import owner_of, raiser_of, what_changed

TRACEBACK = "Traceback (most recent call last):"
#: Stands between an error and the one that was raised `from` it.
DIRECT_CAUSE = "The above exception was the direct cause of the following exception:"
#: Stands between an error that was caught and another that came while it was dealt with.
HANDLED = "During handling of the above exception, another exception occurred:"
#: Begins what `faulthandler` prints at a crash.
CRASH_STACK = "Stack (most recent call first):"
FRAME_LINE = re.compile(r'\s+File "(/.+?)"')
#: An exception that is printed without a traceback.
ERROR_LINE = re.compile(r"[\w.]+(Error|Exception)\b")
#: torch.distributed puts this before each line of a traceback.
RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")
#: What differs between two runs of the same failure.
INCIDENTAL = re.compile(r"/tmp/\S+|0x[0-9a-f]+|\b\d{3,}\b")
#: A shell reports a program that a signal killed as this plus the signal's number.
SHELL_SIGNAL_BASE = 128

#: Among an image's reports: how each module that was tried ended in the untouched base.
BASE_IMPORTS = "base-imports.json"
#: Errors that name something which is missing, and which a GPU would not bring.
MISSING = re.compile(
    r"No module named|cannot open shared object file|undefined symbol|version `.*' not found"
    r"|empty namespace package"
)
MISSING_NAME = re.compile(r"cannot import name .* \((/.+)\)")
#: The worst comes first.
SEVERITY = (Status.FAILED, Status.WARNING, Status.NOT_CHECKED)
MOST_TRACEBACKS = 5
MOST_NEXT_STEPS = 2
LINES_OF_A_TRACEBACK = 400

#: The failure of each module in the base, or None for one that worked.
BaseImports = Mapping[str, "Failure | None"]


@dataclass(frozen=True)
class Failure:
    """Why a process failed."""

    #: The true cause, on one line.
    error: str
    #: The files that the error passed through, the outermost first.
    files: list[str]
    #: All that the process printed.
    output: list[str] = field(default_factory=list)
    #: Whether the process ended on an error that only means that there is no GPU.
    lacks_a_gpu: bool = False
    #: Whether such an error led up to the end, even if it was caught.
    missed_a_gpu: bool = False
    timed_out: bool = False
    #: Whether the very module or name that was asked for does not exist.
    is_absent: bool = False

    def repeats(self, other: Failure) -> bool:
        """Say whether this is the other's error, raised through all the same files."""
        is_same_error = INCIDENTAL.sub("", self.error) == INCIDENTAL.sub("", other.error)
        return is_same_error and set(other.files) <= set(self.files)


@dataclass
class _Raised:
    """One exception in the output."""

    #: DIRECT_CAUSE or HANDLED, if it is chained to the one before.
    link: str
    files: list[str] = field(default_factory=list)
    error: str = ""
    #: The lines after `error`: more of its message, or whatever was printed next.
    then: list[str] = field(default_factory=list)


def read_failure(ended: ChildExit, rules: ProbeRules, *, is_uncaught: bool = False) -> Failure:
    """Describe a process that did not end well.

    `is_uncaught` says that it is known to have ended on its last traceback.
    """
    output = ended.output
    if ended.status is None:
        return Failure(ended.trouble, [], output, timed_out=True)
    if ended.status < 0 or ended.status > SHELL_SIGNAL_BASE:
        return Failure(ended.trouble, _files_at_a_crash(output), output)

    last_line = "".join(output[-1:])[:MAX_ERROR_LENGTH]
    ending = f"{last_line} ({ended.trouble})".lstrip()
    raised = _exceptions_in(output)
    if not raised:
        return Failure(ending, [], output, _means_no_gpu(last_line, rules))

    chain = _chain_of_the_last(raised, (DIRECT_CAUSE,))
    cause = chain[-1].error[:MAX_ERROR_LENGTH]
    lacks_a_gpu = any(_means_no_gpu(link.error, rules) for link in chain)
    epilogues = tuple(rules["error_epilogues"])
    if not is_uncaught and not all(line.startswith(epilogues) for line in raised[-1].then):
        # The process went on, so that error may have been handled.
        error = ending if lacks_a_gpu else f"{cause}, and then: {ending}"
        return Failure(error, [], output, _means_no_gpu(last_line, rules))
    with_handled = _chain_of_the_last(raised, (DIRECT_CAUSE, HANDLED))
    missed_a_gpu = any(_means_no_gpu(link.error, rules) for link in with_handled)
    files = [path for link in chain for path in link.files]
    return Failure(cause, files, output, lacks_a_gpu, missed_a_gpu)


def _means_no_gpu(line: str, rules: ProbeRules) -> bool:
    return any(words in line for words in rules["no_gpu_messages"])


def _exceptions_in(output: list[str]) -> list[_Raised]:
    raised: list[_Raised] = []
    link = ""
    for printed in output:
        line = RANK_PREFIX.sub("", printed)
        is_in_traceback = bool(raised) and not raised[-1].error
        if line in (DIRECT_CAUSE, HANDLED):
            link = line
        elif line.endswith(TRACEBACK):
            raised.append(_Raised(link))
            link = ""
        elif is_in_traceback and line.startswith(" "):
            raised[-1].files += FRAME_LINE.findall(line)
        elif is_in_traceback:
            raised[-1].error = line
        elif ERROR_LINE.match(line):
            raised.append(_Raised(link, error=line))
            link = ""
        elif raised and line:
            raised[-1].then.append(line)
    for entry in raised:
        if entry.error.rstrip().endswith(":") and entry.then:  # its message starts on a new line
            entry.error = f"{entry.error.rstrip()} {entry.then.pop(0).strip()}"
    return [entry for entry in raised if entry.error]


def _chain_of_the_last(raised: list[_Raised], links: tuple[str, ...]) -> list[_Raised]:
    """Return the last exception, and then each earlier one that these links lead to."""
    chain = []
    for entry in reversed(raised):
        chain.append(entry)
        if entry.link not in links:
            break
    return chain


def _files_at_a_crash(output: list[str]) -> list[str]:
    if CRASH_STACK not in output:
        return []
    stack = output[output.index(CRASH_STACK) :]
    return [path for line in reversed(stack) for path in FRAME_LINE.findall(line)]


class Verdict(NamedTuple):
    """What one failure means for the image."""

    status: Status
    reason: str
    failure: Failure
    #: The module of the base whose own failure this repeats, if there is one.
    inherited_from: str | None = None
    #: Whether a package that nothing needs may lack no more than a GPU.
    may_lack_a_gpu: bool = False
    #: Whether it worked in the base.
    is_harm: bool = False


def as_stored(imports: BaseImports) -> dict[str, Any]:
    """Return what the untouched base did as JSON, for the later stages and for `verify`."""
    return {
        name: failure and {"error": failure.error, "files": failure.files}
        for name, failure in imports.items()
    }


def read_base_imports(expected: Expected) -> BaseImports:
    """Return what the untouched base did, as far as the build or `verify --base` has tried it."""
    stored = {}
    if expected.reports and (file := Path(expected.reports, BASE_IMPORTS)).exists():
        stored = json.loads(file.read_text("utf-8"))
    if isinstance(stored, list):  # release 0.2.0 kept only those that worked
        stored = dict.fromkeys(stored)
    stored |= expected.base_imports
    return {name: entry and Failure(**entry) for name, entry in stored.items()}


def judge(
    module: str | None, failure: Failure, base: BaseImports, expected: Expected, *, is_needed: bool
) -> Verdict:
    """Judge the failure of a module, or with None that of a program."""
    cause = failure.error
    if owner := raiser_of(failure.files):
        cause += f" (raised in {owner})"

    if origin := _inherited_from(module, failure, base):
        cause += ", as in the base" if origin == module else f", as {origin} does in the base"
        evidence = _evidence(failure, origin, expected)
        if not is_needed:
            return Verdict(Status.WARNING, cause, failure, origin, evidence is None)
        if evidence is not None or expected.has_gpu:
            return Verdict(Status.FAILED, cause + (evidence or ""), failure, origin)
        return Verdict(Status.NOT_CHECKED, cause, failure, origin)
    if failure.lacks_a_gpu and not expected.has_gpu:
        return Verdict(Status.NOT_CHECKED, cause, failure)
    if module and module in base and base[module] is None:
        reason = f"the base could import it, and the image cannot: {cause}"
        reason += what_changed(module, failure.error, failure.files, expected)
        return Verdict(Status.FAILED, reason, failure, is_harm=True)
    return Verdict(Status.FAILED if is_needed else Status.WARNING, cause, failure)


def summarise(verdicts: Mapping[str, Verdict], expected: Expected, fix: str = "") -> Result:
    """Return the row for modules that failed. It has the worst status, and names each cause.

    Without `fix`, the next step follows from the causes.
    """
    status = min((verdict.status for verdict in verdicts.values()), key=SEVERITY.index)
    by_reason: dict[str, list[str]] = {}
    for module, verdict in verdicts.items():
        if verdict.status is status:
            by_reason.setdefault(verdict.reason, []).append(module)
    problems = [f"{', '.join(modules)}: {reason}" for reason, modules in by_reason.items()]
    printed = []
    for modules in list(by_reason.values())[:MOST_TRACEBACKS]:
        output = verdicts[modules[0]].failure.output
        printed += [f"import {modules[0]}", *output[-LINES_OF_A_TRACEBACK:]]

    worst = [verdict for verdict in verdicts.values() if verdict.status is status]
    if status is Status.NOT_CHECKED:
        fix = "That cannot be judged without a GPU."
    elif any(verdict.failure.timed_out for verdict in worst):
        fix = "If it is only slow, raise the recipe's `import-timeout`, or pass --import-timeout."
    elif all(verdict.may_lack_a_gpu for verdict in worst):
        fix = "The build did not cause that, and it may only lack a GPU."
    elif all(verdict.inherited_from for verdict in worst):
        fix = "The build did not cause that. Add what it lacks, or take another base."
    elif not fix:
        new = [verdict.failure for verdict in worst if not verdict.inherited_from]
        steps = [next_step(failure.error, failure.files, expected) for failure in new]
        fix = " ".join(list(dict.fromkeys(steps))[:MOST_NEXT_STEPS])
    for_gpu = [name for name, verdict in verdicts.items() if verdict.status is Status.NOT_CHECKED]
    detail = f"{first_few(problems, separator='; ')}. {fix}"
    return Result(status, detail, traceback="\n".join(printed), for_gpu=for_gpu)


def cuda_build(dist: Dist, expected: Expected) -> str | None:
    """Say, as the end of a sentence, that the base has a CUDA build which nothing allows."""
    if dist.name not in expected.allow_cuda and (reason := why_cuda_only(dist, expected.rules)):
        return f"; the base has a CUDA build of it ({reason})"
    return None


def _inherited_from(module: str | None, failure: Failure, base: BaseImports) -> str | None:
    """Return the innermost module that failed in the base as it does within this failure."""
    depths = {}
    for name, earlier in base.items():
        if earlier and (earlier.files or name == module) and failure.repeats(earlier):
            depths[name] = len(earlier.files)
    return min(depths, key=lambda name: (depths[name], name != module), default=None)


def _evidence(failure: Failure, origin: str, expected: Expected) -> str | None:
    """Return what to add to the error if it is sure that a GPU would not help, and else None."""
    package = top_level(origin)
    for dist in installed().values():
        is_its_own = expected.protects(dist) and package in dist.main_modules()
        if is_its_own and (wrong_build := cuda_build(dist, expected)):
            return wrong_build
    # Having found no GPU, a package may try another way, and miss a module that it never needs.
    if failure.missed_a_gpu:
        return None
    if name := MISSING_NAME.search(failure.error):
        # A GPU package may define a name only once it has seen a GPU.
        owner = owner_of(name[1])
        return None if owner and expected.protects(owner) else ""
    return "" if MISSING.search(failure.error) else None
