"""Lines up the forward operations that a pipeline may cut between.

They are those of the model's first run. A second run, of the same model or of one with the same
paths like a frozen reference, goes through the stages beside the first: each of its operations
takes the position of its counterpart.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from autoshard.ir.graph import Op, Value
from autoshard.ir.leaves import Leaf
from autoshard.ir.origin import Phase
from autoshard.passes.analysis.dependence import Gradients
from autoshard.passes.pipeline.cuts import Forward


@dataclass(frozen=True)
class WeightPiece:
    """A leaf, or with `piece` the layers that one chunk runs of a stacked leaf."""

    leaf: Leaf
    piece: int = 0

    @property
    def own_key(self) -> Hashable:
        return self.leaf.name, self.piece

    @property
    def shared_key(self) -> Hashable:
        return self.leaf.model_path or self.leaf.name, self.piece


class _Liner:
    def __init__(self, gradients: set[Value]) -> None:
        self.first_run: list[Op] = []
        self.reads: list[list[Leaf]] = []
        self.positions: dict[Op, int] = {}
        self._made_at: dict[Value, int] = {}
        self._earliest: dict[Value, int] = {}  # Where each could be made, given its weights.
        self._rerun: set[Value] = set()
        self._of_gradients = gradients
        self._first_read: dict[Hashable, int] = {}
        self._module_starts: dict[str, int] = {}
        self._module_ends: dict[str, int] = defaultdict(int)

    def _counterpart(self, weight: WeightPiece) -> int | None:
        return self._first_read.get(weight.own_key, self._first_read.get(weight.shared_key))

    def _rerun_position(self, op: Op, weights: Sequence[WeightPiece]) -> int | None:
        operands = [value for value in op.inputs if value in self._made_at]
        start = self._module_starts.get(op.origin.module, None if op.origin.module else 0)
        if not weights:
            follows_gradients = not self._of_gradients.isdisjoint(op.inputs)
            if follows_gradients or (start is not None and not self._rerun.isdisjoint(operands)):
                return max([start or 0, *(self._made_at[value] for value in operands)])
            return None
        known = [at for weight in weights if (at := self._counterpart(weight)) is not None]
        if len(known) < len(weights):
            return None
        ready = max((self._earliest[value] for value in operands), default=0)
        reach = max(*known, *(self._module_ends[_module_of(weight)] for weight in weights))
        # Otherwise the weight is tied: its operand has come a long way since its first use.
        return max(ready, *known) if ready <= reach or self._rerun.issuperset(operands) else None

    def add(self, op: Op, weights: Sequence[WeightPiece]) -> None:
        if (position := self._rerun_position(op, weights)) is not None:
            self._rerun.update(op.outputs)
        else:
            position = len(self.first_run)
            self.first_run.append(op)
            self.reads.append([])
            self._module_starts.setdefault(op.origin.module, position)
        for weight in weights:
            if weight.own_key not in self._first_read or op is self.first_run[-1]:
                self.reads[position].append(weight.leaf)
            if self._counterpart(weight) is None and (module := _module_of(weight)):
                self._module_ends[module] = position
            self._first_read.setdefault(weight.own_key, position)
            self._first_read.setdefault(weight.shared_key, position)
        ready = max((self._earliest.get(value, 0) for value in op.inputs), default=0)
        self._earliest |= dict.fromkeys(op.outputs, position if weights else ready)
        self._made_at |= dict.fromkeys(op.outputs, position)
        self.positions[op] = position

    def pull_forward(self) -> None:
        """What leads into a second run, like its own dropout of a shared input, goes with it."""
        due: dict[Value, int] = {}
        for op, position in reversed(self.positions.items()):
            self.positions[op] = min([position, *(due[v] for v in op.outputs if v in due)])
            for value in op.inputs:
                due[value] = min(due.get(value, position), self.positions[op])


def _module_of(weight: WeightPiece) -> str:
    """The weight's module; nothing for a stack, whose pieces lie far apart."""
    return "" if weight.piece else weight.leaf.model_path.rpartition(".")[0]


def line_up(
    weights_of: Mapping[Op, Sequence[WeightPiece]],
    costs: Mapping[Op, float],
    values: Mapping[str, Value],
) -> tuple[Forward, dict[Op, int]]:
    """The first run, and the position in it of each forward operation.

    Args:
        weights_of: For each operation that needs a chunk, in order, the weights that it reads.
    """
    made = {value for op in weights_of for value in op.outputs}

    def is_forward(op: Op, gradients: set[Value]) -> bool:
        """Whether it is the model's work.

        Work on gradients counts as the model's again where it meets weights or activations.
        """
        reads = made.intersection(op.inputs)
        is_on_gradients = reads and reads <= gradients and not weights_of[op]
        return op.phase is not Phase.BACKWARD and not is_on_gradients

    gradients = Gradients(weights_of, unless=is_forward)
    liner = _Liner(gradients.values)
    for op, weights in weights_of.items():
        if op not in gradients.vertices:
            liner.add(op, weights)
    liner.pull_forward()
    totals = [0.0] * len(liner.first_run)
    for op, position in liner.positions.items():
        totals[position] += costs[op]
    return Forward(liner.first_run, liner.reads, totals, values), liner.positions
