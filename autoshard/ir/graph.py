"""Programs in SSA form. Values and operations compare by identity and are never mutated."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autoshard.ir.origin import Origin

Shape = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Value:
    """An array. With `literal` set it is that scalar, and no operation defines it."""

    shape: Shape
    dtype: Any
    literal: Any = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(eq=False, slots=True)
class Op:
    """One operation.

    Attributes:
        primitive: What to bind with `params`; None for operations that autoshard defines.
        regions: Bodies of control flow. They see only their own inputs.
        effectful: Whether it must run even if nothing reads its outputs.
        facts: What analysis has learnt about the operands, for the operation's rule.
        run: In a per-device program, a function of the local operands that stands in for
            binding the primitive.
    """

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    params: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin = Origin()  # noqa: RUF009 (it is frozen)
    primitive: Any = None
    regions: tuple["Graph", ...] = ()
    effectful: bool = False
    facts: Hashable = None
    run: Callable[..., Any] | None = None

    def rewired(
        self,
        inputs: tuple[Value, ...],
        outputs: tuple[Value, ...] | None = None,
        regions: tuple["Graph", ...] | None = None,
    ) -> "Op":
        """The same operation on other values; several times faster than `dataclasses.replace`."""
        return Op(
            self.name,
            inputs,
            self.outputs if outputs is None else outputs,
            self.params,
            self.origin,
            self.primitive,
            self.regions if regions is None else regions,
            self.effectful,
            self.facts,
            self.run,
        )


@dataclass(eq=False, slots=True)
class Graph:
    """Operations in an order in which they can run."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    def walk(self) -> Iterator[Op]:
        """Every operation, each before those of its regions."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


def without_dead_ops(graph: Graph) -> Graph:
    """Drops the operations that lead to no output and no effect."""
    live = set(graph.outputs)
    kept = []
    for op in reversed(graph.ops):
        if op.effectful or not live.isdisjoint(op.outputs):
            live.update(op.inputs)
            kept.append(op)
    return Graph(graph.inputs, tuple(reversed(kept)), graph.outputs)


def cast(value: Value, dtype: Any, origin: Origin) -> Op:
    """A conversion that a pass adds."""
    result = Value(value.shape, dtype)
    return Op(
        "convert_element_type", (value,), (result,), origin=origin, run=lambda x: x.astype(dtype)
    )


def substitute(graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
    """Makes every use of a key a use of its replacement."""

    def replaced(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple([replacements.get(value, value) for value in values])

    ops = tuple(op.rewired(replaced(op.inputs)) for op in graph.ops)
    return Graph(graph.inputs, ops, replaced(graph.outputs))


def copied(graph: Graph) -> Graph:
    """With values of its own, since placements are recorded by value."""
    new: dict[Value, Value] = {}

    def fresh(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(
            v if v.literal is not None else new.setdefault(v, Value(v.shape, v.dtype))
            for v in values
        )

    ops = (
        op.rewired(fresh(op.inputs), fresh(op.outputs), tuple(map(copied, op.regions)))
        for op in graph.ops
    )
    return Graph(fresh(graph.inputs), tuple(ops), fresh(graph.outputs))


def work_key(op: Op) -> Hashable | None:
    """Equal for operations that give equal results. None for one that must not be merged."""
    if op.effectful or op.regions or not op.outputs:
        return None
    inputs = tuple([v if v.literal is None else (v.dtype, v.literal.tobytes()) for v in op.inputs])
    params = tuple([item for item in op.params.items() if item[1] is not None])
    if op.name == "constant" and isinstance(op.params["array"], np.ndarray):
        params = (("array", op.params["array"].tobytes()),)
    key = op.name, inputs, params, op.facts, tuple([(v.shape, v.dtype) for v in op.outputs])
    try:
        hash(key)
    except TypeError:
        return None
    return key


def in_running_order(graph: Graph) -> Graph:
    """Puts off each operation that stands before one of its operands, by no more than needed."""
    missing = {value for op in graph.ops for value in op.outputs}
    waiting: dict[Value, list[Op]] = defaultdict(list)
    ordered = []
    for next_op in graph.ops:
        pending = [next_op]
        while pending:
            op = pending.pop()
            if (operand := next((v for v in op.inputs if v in missing), None)) is not None:
                waiting[operand].append(op)
                continue
            ordered.append(op)
            missing.difference_update(op.outputs)
            pending += reversed([user for value in op.outputs for user in waiting.pop(value, ())])
    if waiting:
        raise AssertionError("operations depend on each other in a cycle")
    return Graph(graph.inputs, tuple(ordered), graph.outputs)
