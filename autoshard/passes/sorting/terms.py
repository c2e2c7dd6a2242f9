"""Value numbering: arrays with one term have the same elements, in row-major order.

Shapes don't count, so a reshape keeps its operand's term, and an array of one number has that
number's. A recomputed value gets the term of the original.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from autoshard.ir.graph import Op, Value
from autoshard.ir.operations import CAST, RESHAPES
from autoshard.passes.sorting import bounds
from autoshard.passes.sorting.bounds import Bounds
from autoshard.rules.elementwise import ELEMENTWISE


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    """Compared by identity. `number` is every element, where that is known."""

    name: str
    operands: tuple["Term", ...] = ()
    bounds: Bounds | None = None
    number: float | None = None


COUNTING = "counting"
"""The name of the term 0, 1, 2 and so on."""


def _keeps_row_major_order(op: Op) -> bool:
    if op.name not in RESHAPES or op.inputs[0].size != op.outputs[0].size:
        return False
    order = op.params.get("permutation") or op.params.get("broadcast_dimensions")
    order = op.params["dimensions"] if op.name == "reshape" else order
    return order is None or list(order) == sorted(order)


def _parameters(op: Op) -> tuple[Hashable, ...]:
    """A scatter's name says how it combines, unless it has none but "scatter"."""
    if op.name == "constant" and isinstance(op.params["array"], np.ndarray):
        return (op.params["array"].tobytes(),)
    ignored = ("update_jaxpr",) if op.name.startswith("scatter-") else ()
    return tuple(item for item in op.params.items() if item[0] not in ignored)


def _counts_up(op: Op) -> bool:
    result = op.outputs[0]
    if not jnp.issubdtype(result.dtype, jnp.integer) or result.size < 2:
        return False
    if op.name == "iota":
        is_whole = result.shape[op.params["dimension"]] == result.size
        return is_whole and bounds.contains(bounds.of_dtype(result.dtype), (0, result.size - 1))
    return op.name == "constant" and (op.params["array"].ravel() == np.arange(result.size)).all()


class Terms:
    """Makes each term once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Term] = {}

    def make(
        self, name: str, operands: Sequence[Term], details: Hashable, limits: Bounds | None
    ) -> Term:
        if limits and limits[0] == limits[1]:
            return self._number(limits[0], limits)
        term = Term(name, tuple(operands), limits)
        try:
            return self._made.setdefault((name, term.operands, details), term)
        except TypeError:  # A parameter is not hashable.
            return term

    def _number(self, number: float, limits: Bounds | None, dtype: object = None) -> Term:
        """Integers of all widths are one; floats differ by dtype and by the sign of zero."""
        key = "number", repr(number), dtype
        return self._made.setdefault(key, Term("number", (), limits, number))

    def unknown(self, value: Value) -> Term:
        """A literal's term, or else one that nothing else has."""
        limits = bounds.of_dtype(value.dtype)
        if value.literal is not None and limits:
            return self._number(int(value.literal), (int(value.literal),) * 2)
        if value.literal is not None and jnp.issubdtype(value.dtype, jnp.floating):
            return self._number(float(value.literal), None, value.dtype)
        return Term("unknown", (), limits)

    def _same_as(self, op: Op, operands: Sequence[Term]) -> Term | None:
        """The term of a result that is an operand in effect, or a known number."""
        if not operands:
            return None
        first, result = operands[0], op.outputs[0]
        if _keeps_row_major_order(op) or (op.name in RESHAPES and first.number is not None):
            return first
        if op.name == CAST:
            is_exact = bounds.contains(bounds.of_dtype(result.dtype), first.bounds)
            return first if is_exact or op.inputs[0].dtype == result.dtype else None
        if op.name in ("eq", "ne") and first is operands[1] and first.bounds:
            are_alike = op.inputs[0].shape == op.inputs[1].shape
            answer = int(op.name == "eq")
            return self._number(answer, (answer, answer)) if are_alike else None
        if op.name in ("max", "min"):
            for term, other, value in zip(operands, operands[::-1], op.inputs, strict=True):
                low, high = (other, term) if op.name == "max" else (term, other)
                wins = low.bounds and high.bounds and low.bounds[1] <= high.bounds[0]
                if wins and value.size == result.size:
                    return term
        return None

    def of_results(self, op: Op, operands: Sequence[Term]) -> list[Term]:
        """For an operation without regions."""
        if op.effectful or not op.outputs or op.name.startswith("empty"):
            return list(map(self.unknown, op.outputs))
        if same := self._same_as(op, operands):
            return [same]
        result = op.outputs[0]
        if _counts_up(op):
            return [self.make(COUNTING, (), result.size, (0, result.size - 1))]
        is_flat = op.name in ELEMENTWISE and all(v.size in (1, result.size) for v in op.inputs)
        shapes = () if is_flat else tuple(v.shape for v in (*op.inputs, *op.outputs))
        details = _parameters(op), shapes, tuple(value.dtype for value in (*op.inputs, result))
        known = [term.bounds for term in operands]
        return [
            self.make(op.name, operands, (details, index), bounds.infer(op, index, known))
            for index in range(len(op.outputs))
        ]
