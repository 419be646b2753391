"""Plans and reports, as a person reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rocmimg.cli.terminal import STATUS_COLOURS, say, show_table
from rocmimg.image.report import Report
from rocmimg.project import findings
from rocmimg.project.findings import Finding

if TYPE_CHECKING:
    from rocmimg.publish.batch import Outcome

_PLAN_COLOURS = dict.fromkeys((findings.OVERRULED, findings.CHANGED, findings.HELD_BACK), "yellow")


def show_findings(rows: list[Finding], verbose: bool) -> None:
    table = []
    for action in findings.ACTIONS:
        chosen = [row for row in rows if row.action == action]
        # These are many and unsurprising, so they share a row.
        plain = [
            row
            for row in chosen
            if not verbose and row.reason.startswith(("resolved to", "the base has", "for "))
        ]
        table += [
            (action, row.subject, "WARNING: " * row.warning + row.reason)
            for row in chosen
            if row not in plain
        ]
        if plain and action == findings.KEPT:
            table.append(
                (
                    action,
                    f"{len(plain)} requirements",
                    f"not GPU builds: {', '.join(dict.fromkeys(row.name for row in plain))}",
                )
            )
        elif plain:
            table.append(
                (
                    action,
                    f"{len(plain)} packages",
                    "needed, and not in the base; --verbose lists them",
                )
            )
    show_table(("action", "what", "why"), table, _PLAN_COLOURS)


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
