"""How often a loop runs."""

from collections.abc import Iterator, Mapping

from autoshard.ir.graph import Graph, Op, Value


def _producer(graph: Graph, value: Value) -> Op | None:
    return next((op for op in graph.ops if value in op.outputs), None)


def trip_count(loop: Op, casts: Mapping[Value, Op]) -> int | None:
    """A scan's length, or that of a while loop that counts up from one constant to another.

    Args:
        casts: The conversions in the graph around the loop, by their results.
    """
    if "length" in loop.params:
        return int(loop.params["length"])
    (condition, body), constants = loop.regions, loop.params["constants"]

    def constant(value: Value, region: Graph) -> int | None:
        if value in region.inputs:
            index = region.inputs.index(value)
            is_unchanged = (
                index < constants or body.outputs[index - constants] is body.inputs[index]
            )
            return initial(index) if is_unchanged else None
        return (
            int(value.literal) if value.literal is not None and value.dtype.kind in "iu" else None
        )

    def initial(index: int) -> int | None:
        value = loop.inputs[index]
        value = casts[value].inputs[0] if value in casts else value
        return (
            int(value.literal) if value.literal is not None and value.dtype.kind in "iu" else None
        )

    test = _producer(condition, condition.outputs[0])
    if (
        test is None
        or test.name not in ("lt", "le")
        or test.inputs[0] not in condition.inputs[constants:]
    ):
        return None
    counter = condition.inputs.index(test.inputs[0])
    advance = _producer(body, body.outputs[counter - constants])
    if advance is None or advance.name != "add" or advance.inputs[0] is not body.inputs[counter]:
        return None
    start, stop, stride = (
        initial(counter),
        constant(test.inputs[1], condition),
        constant(advance.inputs[1], body),
    )
    if start is None or stop is None or stride is None or stride <= 0:
        return None
    return len(range(start, stop + (test.name == "le"), stride))


def runs(graph: Graph, count: int = 1, note: str = "") -> Iterator[tuple[Op, int, str]]:
    """Each operation, how often it runs, and what makes that count uncertain."""
    producers = {
        value: op for op in graph.ops if op.name == "convert_element_type" for value in op.outputs
    }
    for op in graph.ops:
        yield op, count, note
        trips = trip_count(op, producers) if "carried" in op.params else 1
        for region in op.regions:
            if trips is None:
                yield from runs(region, count, " (in each iteration of a while loop)")
            else:
                yield from runs(
                    region,
                    count * trips,
                    " (if its branch is taken)" if op.name == "cond" else note,
                )
