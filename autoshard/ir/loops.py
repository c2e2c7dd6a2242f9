"""How often a loop runs."""

from collections.abc import Iterator, Mapping

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import CAST


def _producer(graph: Graph, value: Value) -> Op | None:
    return next((op for op in graph.ops if value in op.outputs), None)


def _integer(value: Value) -> int | None:
    return int(value.literal) if value.literal is not None and value.dtype.kind in "iu" else None


def scanned_operands(scan: Op) -> tuple[Value, ...]:
    """The operands that a scan takes one slice at a time."""
    return scan.inputs[scan.params["constants"] + scan.params["carried"] :]


def trip_count(loop: Op, casts: Mapping[Value, Op]) -> int | None:
    """A scan's length, or that of a while loop that counts up from one constant to another.

    Args:
        casts: The conversions in the graph around the loop, by their results.
    """
    if "length" in loop.params:
        return int(loop.params["length"])
    (condition, body), constants = loop.regions, loop.params["constants"]

    def initial(index: int) -> int | None:
        value = loop.inputs[index]
        return _integer(casts[value].inputs[0] if value in casts else value)

    def constant(value: Value, region: Graph) -> int | None:
        if value not in region.inputs:
            return _integer(value)
        index = region.inputs.index(value)
        is_unchanged = index < constants or body.outputs[index - constants] is body.inputs[index]
        return initial(index) if is_unchanged else None

    test, carries = _producer(condition, condition.outputs[0]), condition.inputs[constants:]
    if test is None or test.name not in ("lt", "le") or test.inputs[0] not in carries:
        return None
    counter = condition.inputs.index(test.inputs[0])
    advance = _producer(body, body.outputs[counter - constants])
    if advance is None or advance.name != "add" or advance.inputs[0] is not body.inputs[counter]:
        return None
    start, stop = initial(counter), constant(test.inputs[1], condition)
    stride = constant(advance.inputs[1], body)
    if start is None or stop is None or stride is None or stride <= 0:
        return None
    return len(range(start, stop + (test.name == "le"), stride))


def runs(
    graph: Graph, count: int = 1, doubt: Op | None = None
) -> Iterator[tuple[Op, int, Op | None]]:
    """Each operation, how often it runs, and the cond or while that makes that count uncertain."""
    casts = {op.outputs[0]: op for op in graph.ops if op.name == CAST}
    for op in graph.ops:
        yield op, count, doubt
        trips = trip_count(op, casts) if "carried" in op.params else 1
        is_uncertain = trips is None or op.name == "cond"
        for region in op.regions:
            inner_count = count if trips is None else count * trips
            yield from runs(region, inner_count, op if is_uncertain else doubt)
