"""The pictures of the HTML report. None grows with the number of devices or micro-batches."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jax.sharding import Mesh

from autoshard.ir.placement import group_size
from autoshard.ir.schedules import BACKWARD, FORWARD, WEIGHT_GRADIENTS, Timed, traversal_kind
from autoshard.passes.pipeline.staged import Staged
from autoshard.report.inputs import Input
from autoshard.report.markup import Markup, tag
from autoshard.report.wording import duration

_COLOURS = 6
_TASK_COLOURS = {FORWARD: "c0", BACKWARD: "c1", WEIGHT_GRADIENTS: "c2", "busy": "c3"}
_MOST_DEVICES = 32
_MOST_TASKS = 4000
_TILE = 36


def colour(mesh: Mesh, axis: str) -> str:
    return f"c{mesh.axis_names.index(axis) % _COLOURS}"


def axis_chip(mesh: Mesh, axis: str) -> Markup:
    return tag(f"span.chip.{colour(mesh, axis)}", str(axis))


def mesh_figure(mesh: Mesh) -> Markup:
    """Devices in nested boxes, an axis a level. A large mesh shows only each axis's ends."""
    axes = [axis for axis, size in mesh.shape.items() if size > 1]

    def shown(axis: str) -> Sequence[int | None]:
        size = mesh.shape[axis]
        if mesh.size <= _MOST_DEVICES or size <= (8 if axis == axes[-1] else 2):
            return range(size)
        return [*range(4 if axis == axes[-1] else 1), None, size - 1]

    def boxes(devices: np.ndarray, level: int) -> Markup:
        axis = axes[level]

        def box(index: int | None) -> Markup:
            if index is None:
                return tag("span.gap", "…")
            label = f"{axis} {index}"
            if level == len(axes) - 1:
                return tag(f"span.device.{colour(mesh, axis)}", str(devices[index].id), title=label)
            inside = boxes(devices[index], level + 1)
            return tag(f"div.group.{colour(mesh, axis)}", tag("small", label), inside)

        return tag("div.boxes", map(box, shown(axis)))

    return boxes(mesh.devices.squeeze(), 0) if axes else Markup()


def tile_figure(mesh: Mesh, each: Input) -> Markup:
    """An array cut along two of its dimensions, with one device's part filled in."""
    dims = each.placement.dims
    if not dims:
        return Markup()
    chosen = sorted(sorted(range(len(dims)), key=lambda d: (not dims[d], -each.shape[d]))[:2])
    down, across = dims[chosen[0]] if len(chosen) > 1 else (), dims[chosen[-1]]
    height = _TILE if len(dims) > 1 else _TILE // 3
    rows, columns = (min(group_size(axes, mesh.shape), 8) for axes in (down, across))
    cuts = (
        (down, "".join(f"M0 {i * height / rows:g}h{_TILE}" for i in range(1, rows))),
        (across, "".join(f"M{i * _TILE / columns:g} 0v{height}" for i in range(1, columns))),
    )
    return tag(
        "svg.tile",
        tag("rect.own", width=f"{_TILE / columns:g}", height=f"{height / rows:g}"),
        [tag(f"path.{colour(mesh, axes[0])}", d=path) for axes, path in cuts if path],
        tag("rect.frame", width=_TILE, height=height),
        viewBox=f"-1 -1 {_TILE + 2} {height + 2}",
        width=_TILE + 2,
        height=height + 2,
    )


def bar(
    parts: Mapping[str, float], full: float, show: Callable[[float], str], kind: str = ""
) -> Markup:
    """The parts side by side, in a track that stands for `full`."""
    return tag(
        f"div.bar{kind}",
        (
            tag(
                f"span.c{i}",
                style=f"width:{100 * amount / full:.2f}%",
                title=f"{name} {show(amount)}",
            )
            for i, (name, amount) in enumerate(parts.items())
            if amount
        ),
    )


def legend(parts: Mapping[str, float], show: Callable[[float], str]) -> Markup:
    items = enumerate(parts.items())
    return tag("p.legend", (tag(f"span.c{i}", f"{name} {show(n)} ") for i, (name, n) in items if n))


def _merged(tasks: Sequence[Timed], least_gap: float) -> list[tuple[float, float]]:
    spans: list[tuple[float, float]] = []
    for _, start, end in tasks:
        if spans and start - spans[-1][1] < least_gap:
            start = spans.pop()[0]
        spans.append((start, end))
    return spans


def timeline_figure(timeline: Sequence[Timed], staged: Staged) -> Markup:
    """A row for each stage. Where tasks are too many to see, it shows when the stage is busy."""
    stages = staged.shape.stages
    left, width, pitch = 72, 888, max(3, min(26, 400 // stages))
    total = max((timed.end for timed in timeline), default=0) or 1
    by_stage: list[list[Timed]] = [[] for _ in range(stages)]
    for timed in timeline:
        by_stage[staged.stage_of(timed.task.chunk)].append(timed)
    is_detailed = len(timeline) <= min(_MOST_TASKS, stages * width // 3)
    plain_kinds = {traversal_kind(n): traversal_kind(n % 2) for n in range(staged.traversals)}
    paths, labels = defaultdict(list), []

    def draw(kind: str, stage: int, start: float, end: float, label: str = "") -> None:
        x, length = left + width * start / total, width * (end - start) / total
        drawn = length - min(1, length / 5)
        paths[kind].append(f"M{x:.1f} {stage * pitch}h{drawn:.1f}v{pitch * 0.85:g}H{x:.1f}z")
        if label and pitch >= 16 and length >= 9 * len(label) + 2:
            y = (stage + 0.425) * pitch
            labels.append(tag("text.task", label, x=f"{x + drawn / 2:.1f}", y=f"{y:g}"))

    for stage, tasks in enumerate(by_stage):
        if stage % -(-16 // pitch) == 0:
            labels.append(tag("text", f"stage {stage}", x=0, y=f"{(stage + 0.425) * pitch:g}"))
        if is_detailed:
            for task, start, end in tasks:
                draw(plain_kinds.get(task.kind, task.kind), stage, start, end, str(task.microbatch))
        else:
            for start, end in _merged(tasks, total * max(6 / width, stages / _MOST_TASKS)):
                draw("busy", stage, start, end)
            # Gaps too short to draw may still add up.
            share = sum(end - start for _, start, end in tasks) / total
            y = f"{(stage + 0.425) * pitch:g}"
            labels += [tag("text.task", f"{share:.0%} busy", x=left + width // 2, y=y)] * (
                pitch >= 16
            )
    foot, kinds = stages * pitch + 10, [kind for kind in _TASK_COLOURS if kind in paths]
    return tag(
        "div",
        tag(
            "svg.timeline",
            [tag(f"path.{_TASK_COLOURS[kind]}", d="".join(d)) for kind, d in paths.items()],
            labels,
            tag("text", "0", x=left, y=foot),
            tag("text.end", duration(total), x=left + width, y=foot),
            viewBox=f"0 -6 {left + width} {foot + 16}",
            role="img",
            **{"aria-label": "The pipeline's tasks on each stage, over time"},
        ),
        tag("p.legend", (tag(f"span.{_TASK_COLOURS[kind]}", f"{kind} ") for kind in kinds)),
        ()
        if is_detailed
        else tag("p.quiet", "Gaps between tasks that are too short to draw are closed."),
    )
