"""A plan as text. Repeated layers are folded into one row."""

import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
from rich.filesize import decimal

from autoshard.ir.placement import Constraint, Placement

if TYPE_CHECKING:
    from autoshard.report.plan import Plan

_MAX_ROWS = 60
_INDEX = re.compile(r"(?<![^._])\d+(?![^., ])")


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _folded(names: Sequence[str]) -> str:
    """One name for several that differ only in numbers, with `*` where they do."""
    columns = iter(zip(*(_INDEX.findall(name) for name in names), strict=True))
    return _INDEX.sub(lambda match: match[0] if len(set(next(columns))) == 1 else "*", names[0])


def _table(rows: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> list[str]:
    """Aligned columns, each row followed by its note if it has one."""
    shown = [[_printable(cell) for cell in row] for row in rows[:_MAX_ROWS]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = []
    for i, row in enumerate(shown):
        lines.append("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
        lines += [f"      {_printable(note)}" for note in notes[i : i + 1]]
    if len(rows) > _MAX_ROWS:
        lines.append(f"  ... and {len(rows) - _MAX_ROWS} smaller rows")
    return lines


def _placements(plan: "Plan", types: Mapping[str, jax.ShapeDtypeStruct]) -> list[str]:
    groups: dict[tuple[str, str, str, int], list[str]] = defaultdict(list)
    for name, sharding in plan.placements.items():
        shape, dtype = types[name].shape, types[name].dtype
        placement = Placement(Constraint.from_spec(sharding.spec, len(shape), "").dims)
        local = math.prod(sharding.shard_shape(shape)) * dtype.itemsize
        array = f"{dtype}[{','.join(map(str, shape))}]"
        groups[
            _INDEX.sub("*", name), array, str(placement) if placement.axes else "replicated", local
        ].append(name)
    sizes = {key: key[3] * len(names) for key, names in groups.items()}
    largest = set(sorted(groups, key=sizes.__getitem__, reverse=True)[:_MAX_ROWS])
    rows = [
        [
            _folded(names) + (f" (x{len(names)})" if len(names) > 1 else ""),
            key[1],
            key[2],
            decimal(sizes[key]),
        ]
        for key, names in sorted(groups.items(), key=lambda item: item[0] not in largest)
    ]
    where = "over one device of each stage" if plan.pipeline else "on each device"
    return [f"Placements: {decimal(sum(sizes.values()))} of inputs {where}", *_table(rows)]


def _where(modules: Iterable[str], source: str) -> str:
    module = _folded(list(modules))
    return f"{module}  {os.path.basename(source)}".strip()


def _collectives(plan: "Plan") -> list[str]:
    if not plan.collectives:
        return ["Collectives: none"]
    groups = defaultdict(list)
    for c in plan.collectives:
        groups[
            c.kind, c.axes, c.bytes, _INDEX.sub("*", c.module), c.source, _INDEX.sub("*", c.reason)
        ].append(c)
    ranked = sorted(groups.values(), key=lambda group: -sum(c.sent_bytes for c in group))
    rows = [
        [
            f"{group[0].kind} over {'*'.join(group[0].axes)}",
            f"{sum(c.count for c in group)} x {decimal(group[0].bytes)}",
            f"sends {decimal(sum(c.sent_bytes for c in group))}",
            _where((c.module for c in group), group[0].source),
        ]
        for group in ranked
    ]
    predicted = ", predicted: XLA partitions this program" if plan.lowering == "jit" else ""
    heading = f"Collectives: the busiest device sends {decimal(plan.sent_bytes)} a step{predicted}"
    return [heading, *_table(rows, [_folded([c.reason for c in group]) for group in ranked])]


def _fallbacks(plan: "Plan") -> list[str]:
    if not plan.fallbacks:
        return ["Fallbacks: none"]
    ranked = sorted(plan.fallbacks, key=lambda fallback: -fallback.bytes)
    rows = [
        [
            f.operation,
            f"{decimal(f.bytes)} whole",
            f"sends {decimal(f.sent_bytes)}",
            _where([f.module], f.source),
        ]
        for f in ranked
    ]
    return ["Fallbacks: every device runs these whole", *_table(rows, [f.reason for f in ranked])]


def _notes(plan: "Plan") -> list[str]:
    groups = defaultdict(list)
    for note in plan.notes:
        groups[_INDEX.sub("*", note)].append(note)
    return ["Notes", *_table([[_folded(notes)] for notes in groups.values()])] if groups else []


def _stages(plan: "Plan") -> list[str]:
    if (pipeline := plan.pipeline) is None:
        return []
    chunks = f", {pipeline.chunks} chunks a stage" if pipeline.chunks > 1 else ""
    heading = (
        f"Pipeline: {pipeline.schedule} over {pipeline.microbatches} micro-batches{chunks}, idle "
        f"{pipeline.idle_share:.0%} of the time (simulated)"
    )
    rows = [
        [
            f"stage {i}",
            f"{decimal(s.parameter_bytes)} of parameters",
            f"{s.flops / 1e9:.3g} GFLOP",
            f"sends {decimal(s.transfer_bytes)} to other stages",
        ]
        for i, s in enumerate(pipeline.stages)
    ]
    return [heading, *_table(rows, [_modules(stage.parameters) for stage in pipeline.stages])]


def _modules(parameters: Sequence[str]) -> str:
    """The blocks and modules that some parameters belong to, with runs of blocks as ranges."""
    numbers: dict[str, list[int]] = defaultdict(list)
    depth = 3 if parameters and parameters[0].split(".")[1:2] == ["params"] else 2
    for name in parameters:
        if index := _INDEX.search(name):
            numbers[name[: index.start()]].append(int(index[0]))
        else:
            numbers[".".join(name.split(".")[:depth])] += []

    def ranges(found: Sequence[int]) -> str:
        runs = itertools.groupby(enumerate(sorted(set(found))), lambda pair: pair[1] - pair[0])
        ends = ([number for _, number in run] for _, run in runs)
        return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ends)

    return ", ".join(prefix + ranges(found) for prefix, found in numbers.items())


def format_plan(plan: "Plan", types: Mapping[str, jax.ShapeDtypeStruct]) -> str:
    mesh = " x ".join(f"{axis}={size}" for axis, size in plan.mesh.shape.items())
    platform = plan.mesh.devices.flat[0].platform
    heading = [
        f"Plan for {mesh} ({plan.mesh.size} {platform} devices), lowered to {plan.lowering}",
        f"Batch: {', '.join(plan.batch) or 'not split'}",
    ]
    sections = [
        list(map(_printable, heading)),
        _stages(plan),
        _placements(plan, types),
        _collectives(plan),
        _fallbacks(plan),
        _notes(plan),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)
