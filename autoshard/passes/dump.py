"""Writes the step to a file after each pass, if AUTOSHARD_DUMP names a folder."""

import itertools
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from autoshard.errors import ShardingError
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.placement import Placement
from autoshard.ir.printer import format_graph
from autoshard.passes.compilation import Compilation


def _placements(step: Compilation) -> Mapping[Value, Placement]:
    """As far as they are known: the layout's, else propagation's, else the annotations'."""
    if step.layout.made:
        return step.layout.made
    made = {v: Placement(c.dims) for node, c in step.constraints.items() for v in node.outputs}
    for node, split in step.splits.items():
        made.update(zip(node.outputs, node.rule.placements(split)[1], strict=True))
    return made


def _decisions(step: Compilation) -> dict[Op | Graph | None, list[str]]:
    """What has been decided for each operation, but is not yet written into the graph."""
    found: dict[Op | Graph | None, list[str]] = defaultdict(list)
    for axis, guide in step.guides.items() if not step.splits else ():
        for node in guide.factors:
            found[node.op].append(f"guided on {axis}")
    for (user, index), dtype in step.layout.travels_as.items():
        found[user].append(f"operand {index} travels as {dtype}")
    for user, index in step.layout.needed_sorted:
        found[user].append(f"operand {index} is sorted")
    for op, chunk in step.chunks.chunk_of.items() if step.chunks else ():
        found[op].append(f"chunk {chunk}")
    return found


def _heading(step: Compilation) -> Iterator[str]:
    inputs = step.inputs
    yield from (f"# note: {note}" for note in (*step.placement_notes, *step.notes))
    groups = {" data": inputs.data, " weight": inputs.weights, " buffer": inputs.buffers}
    kinds = {index: kind for kind, indices in groups.items() for index in indices}
    for index, leaf in enumerate(inputs.leaves):
        yield f"# input {index}: {leaf.name!r}{kinds.get(index, '')}"


def format_step(step: Compilation, origins: bool = False) -> str:
    """The step in its latest form: a pipeline's programs, one device's, or the whole graph."""
    lines, decisions = list(_heading(step)), _decisions(step)

    def remark(op: Op) -> str:
        where = (op.phase.value, op.origin.module, op.origin.source) if origins else ()
        return ", ".join(filter(None, (*decisions[op], *where)))

    if step.staged:
        for program in step.staged.programs:
            lines.append(f"\n# {program.name}, on stage {program.stage}")
            lines.append(format_graph(program.graph, remark=remark))
    elif step.local.inputs or step.local.outputs:
        lines.append(format_graph(step.local, remark=remark))
    else:
        lines.append(format_graph(step.graph, _placements(step), step.layout.needed, remark))
    return "\n".join(lines) + "\n"


def dumpers(step: Compilation) -> list[Callable[[str], None]]:
    """One function to call with each pass's name, or none. Each compilation gets a new folder."""
    if not (root := os.environ.get("AUTOSHARD_DUMP")):
        return []
    try:
        Path(root).mkdir(parents=True, exist_ok=True)
        prefix = f"{len(os.listdir(root)):03}-"  # Processes may race for it, so more follows.
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=root))
    except OSError as error:
        raise ShardingError(
            f"AUTOSHARD_DUMP is {root!r}, where no folder can be made: {error.strerror}. Name a "
            "folder that you can write to, or unset it."
        ) from None
    numbers = itertools.count()

    def dump(name: str) -> None:
        text = format_step(step, origins=True)
        (folder / f"{next(numbers):02}-{name}.txt").write_text(text, encoding="utf-8")

    return [dump]
