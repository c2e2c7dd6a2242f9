"""Two plans side by side."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from autoshard.report import rows, summary
from autoshard.report.terminal import Printout, paragraph, render, table
from autoshard.report.wording import counted, duration, listed, masked, number, ranges, size

if TYPE_CHECKING:
    from autoshard.report.plan import Plan

_MOST_LEAVES = 15


def _row(name: str, first: float, second: float, show: Callable[[float], str] = size) -> list[str]:
    ratio = f"{second / first:.2f}x" if first and first != second else ""
    return [name, show(first), show(second), ratio]


def _sent(plan: "Plan") -> dict[str, int]:
    groups = defaultdict(list)
    for collective in plan.collectives:
        groups[f"  {collective.kind} over {'*'.join(collective.axes)}"].append(collective)
    return {name: rows.Traffic(group).sent_bytes for name, group in groups.items()}


def _figures(a: "Plan", b: "Plan") -> list[list[str]]:
    def both(name: str, read: Callable[["Plan"], str]) -> list[str]:
        return [name, read(a), read(b), ""]

    def parts(first: dict[str, int], second: dict[str, int]) -> list[list[str]]:
        pairs = {name: (first.get(name, 0), second.get(name, 0)) for name in first | second}
        return [_row(f"  {name.strip()}", *pair) for name, pair in pairs.items() if any(pair)]

    rates = a.tokens_per_second, b.tokens_per_second
    return [
        ["", "this plan", "the other", "ratio"],
        both("Mesh", lambda plan: summary.mesh_shape(plan.mesh)),
        both("Hardware", lambda plan: plan.hardware.name),
        both("Fits", lambda plan: "yes" if plan.fits else "no"),
        _row("Peak memory", a.peak_bytes, b.peak_bytes),
        *parts(rows.memory_parts(a.memory), rows.memory_parts(b.memory)),
        _row("Step", a.step_seconds, b.step_seconds, duration),
        *([_row("Tokens/s", rates[0], rates[1], number)] if rates[0] and rates[1] else []),
        _row("Sent", a.sent_bytes, b.sent_bytes),
        *parts(_sent(a), _sent(b)),
        both("Fallbacks", lambda plan: str(len(plan.fallbacks))),
    ]


def _moved(a: "Plan", b: "Plan") -> list[list[str]]:
    """The leaves that lie differently, largest first. Optimizer state that follows is left out."""
    sides = [{each.name: each for each in plan._evidence.inputs} for plan in (a, b)]
    followers = [
        {
            slot.name
            for family in plan._evidence.families
            for slot in family.slots
            if slot.placement == family.first.placement
        }
        for plan in (a, b)
    ]

    def lies(side: int, names: list[str]) -> str:
        found = [sides[side][name] for name in names]
        stages = ranges(stage for each in found for stage in each.stages)
        return found[0].lies + (f" on stage {stages}" if (a, b)[side].pipeline else "")

    groups = defaultdict(list)
    for name in (name for name in sides[0] if name in sides[1]):
        first, second = lies(0, [name]), lies(1, [name])
        if first != second and not (name in followers[0] and name in followers[1]):
            groups[masked(name), masked(first), masked(second)].append(name)

    def weight(names: list[str]) -> int:
        return sum(side[name].bytes for side in sides for name in names)

    ranked = sorted(groups.values(), key=weight, reverse=True)
    return [[counted(names), lies(0, names), lies(1, names)] for names in ranked]


def compare(a: "Plan", b: "Plan") -> Printout:
    moved = _moved(a, b)
    placements = [paragraph("No leaf is placed differently.")]
    if moved:
        header = ["Placed differently", "this plan", "the other"]
        placements = [table([header, *moved[:_MOST_LEAVES]], indent=0)]
    if (rest := len(moved) - _MOST_LEAVES) > 0:
        placements.append(paragraph(f"... and {rest} more rows"))
    if unshared := sorted(a.placements.keys() ^ b.placements.keys()):
        placements.append(paragraph(f"In only one of the plans: {listed(unshared, 3)}"))
    return render([[table(_figures(a, b), numbers=(3,), indent=0)], placements])
