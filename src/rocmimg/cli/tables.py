"""Plans and reports, as a person reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rocmimg.cli.terminal import STATUS_COLOURS, say, show_table
from rocmimg.image.report import Report
from rocmimg.project.findings import Action, Finding

if TYPE_CHECKING:
    from rocmimg.publish.batch import Outcome

_PLAN_COLOURS: dict[str, str] = dict.fromkeys(
    (Action.OVERRULED, Action.CHANGED, Action.HELD_BACK), "yellow"
)


def show_findings(findings: list[Finding], verbose: bool) -> None:
    """Print a plan's findings by action. Unless `verbose`, the routine ones share a row."""
    table = []
    for action in Action:
        routine = []
        for finding in findings:
            if finding.action is not action:
                continue
            if finding.is_routine and not verbose:
                routine.append(finding)
            elif finding.warning:
                table.append((action, finding.subject, f"WARNING: {finding.reason}"))
            else:
                table.append((action, finding.subject, finding.reason))
        if routine:
            table.append(_shared_row(action, routine))
    show_table(("action", "what", "why"), table, _PLAN_COLOURS)


def _shared_row(action: Action, findings: list[Finding]) -> tuple[Action, str, str]:
    if action is Action.KEPT:
        names = ", ".join(dict.fromkeys(finding.name for finding in findings))
        return action, f"{len(findings)} requirements", f"not GPU builds: {names}"
    why = "needed, and not in the base; --verbose lists them"
    return action, f"{len(findings)} packages", why


def show_report(report: Report) -> None:
    show_table(
        ("check", "status", "detail"),
        [(check.id, check.status, check.detail) for check in report.checks],
        STATUS_COLOURS,
    )
    if report.notice:
        say(report.notice)


def show_outcomes(outcomes: Sequence[Outcome]) -> None:
    if len(outcomes) == 1:
        (outcome,) = outcomes
        if outcome.report:
            show_report(outcome.report)
        if not outcome.error:
            say(f"{outcome.status.capitalize()}: {' '.join(outcome.tags)}")
        return
    rows = [
        (
            o.name,
            o.arch,
            o.status,
            f"{o.seconds:.0f} s",
            str(o.error).splitlines()[0] if o.error else " ".join(o.tags),
        )
        for o in outcomes
    ]
    show_table(("image", "arch", "result", "time", "detail"), rows, STATUS_COLOURS)
    for notice in dict.fromkeys(o.report.notice for o in outcomes if o.report and o.report.notice):
        say(notice)
