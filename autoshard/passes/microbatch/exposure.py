"""Rewrites a step until its values of the whole batch, and its effects, lie outside the loops and
branches that run for each micro-batch.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from autoshard.errors import CouplingError
from autoshard.ir.graph import Graph, Op, without_dead_ops
from autoshard.ir.origin import Phase
from autoshard.passes.microbatch.couplings import HiddenCouplings
from autoshard.passes.microbatch.fission import find_tail, split_off_effects, split_scan
from autoshard.passes.microbatch.recomputed import keep_from_forward_pass
from autoshard.passes.microbatch.unroll import MOST_ITERATIONS, can_unroll, unroll


class _Exposer:
    """One round of rewrites. The innermost control flow goes first."""

    def __init__(self, hidden: HiddenCouplings) -> None:
        self._hidden = hidden
        self.notes: list[str] = []

    def _errors(self, op: Op) -> list[Callable[[str], CouplingError]]:
        """For each value of the whole batch that is needed directly in the op's regions."""
        users = {user for region in op.regions for user in (region, *region.ops)}
        return [error for (user, _), error in self._hidden.enclosed.items() if user in users]

    def _split_scan(self, scan: Op) -> list[Op] | None:
        hidden, (body,) = self._hidden, scan.regions
        waiting = {user for user, _ in hidden.enclosed}
        first = [op for op in body.ops if op in waiting or op.effectful]
        slots = [i for i in range(scan.params["carried"]) if (body, i) in hidden.enclosed]
        tail, carries = find_tail(scan, first, slots)
        if not (tail or carries) or not hidden.on_rows.isdisjoint(tail):
            return None
        # Unrolled, a coupling's recomputation can merge with the forward pass.
        is_coupling = any(op in hidden.serving for op in tail)
        return None if is_coupling and can_unroll(scan) else split_scan(scan, tail, carries)

    def _refusal(self, op: Op) -> CouplingError:
        where = f"inside a {op.name}, which cannot be split in two passes"
        if op.name == "scan":
            where = f"inside a scan of more than {MOST_ITERATIONS} iterations"
        if errors := self._errors(op):
            return errors[0](where)
        inside = (inner for region in op.regions for inner in region.walk())
        effect = next(inner for inner in inside if inner.effectful and not inner.regions)
        return CouplingError(
            f"{effect.origin.source}: {effect.name} must run once, but work on single examples "
            f"needs its result {where}. Call it before the {op.name}, or do without micro-batches."
        )

    def _note(self, op: Op, outcome: str) -> None:
        cause = "it sums over the whole batch" if self._errors(op) else "its effects must run once"
        if op.origin.phase is not Phase.BACKWARD:
            self.notes.append(f"The {op.name} at {op.origin.source} {outcome}, since {cause}")

    def rewrite(self, graph: Graph) -> Graph:
        """`graph` itself if nothing in it has to change."""
        ops: list[Op] = []
        unrolled = set()
        for op in graph.ops:
            regions = op.regions if op.name == "shard_map" else tuple(map(self.rewrite, op.regions))
            if regions != op.regions:
                ops.append(op.rewired(op.inputs, regions=regions))
            elif not (op in self._hidden.repeating_effects or (regions and self._errors(op))):
                ops.append(op)
            elif op.name == "scan" and (parts := self._split_scan(op)):
                ops += parts
            elif can_unroll(op):
                self._note(op, "is unrolled" if op.name == "scan" else "runs every branch")
                unrolled.add(op)
                ops.append(op)
            elif op.effectful and (parts := split_off_effects(op)):
                self._note(op, "runs again, on the whole batch, as far as its effects need")
                ops += parts
            else:
                raise self._refusal(op)
        if not unrolled and tuple(ops) == graph.ops:
            return graph
        rewritten = Graph(graph.inputs, tuple(ops), graph.outputs)
        return unroll(rewritten, unrolled) if unrolled else without_dead_ops(rewritten)


class _Placed(Protocol):
    @property
    def notes(self) -> list[str]: ...


Placed = TypeVar("Placed", bound=_Placed)


def with_couplings_exposed(graph: Graph, place: Callable[[Graph], Placed]) -> tuple[Graph, Placed]:
    """Places `graph`, rewritten as often as loops, conds or remats hide something."""
    notes: dict[str, None] = {}
    while True:
        try:
            placed = place(graph)
        except HiddenCouplings as error:
            hidden = error
        else:
            placed.notes.extend(notes)
            return graph, placed
        if hidden.enclosed or hidden.repeating_effects:
            exposer = _Exposer(hidden)
            graph = exposer.rewrite(graph)
            notes |= dict.fromkeys(exposer.notes)
        else:
            graph = keep_from_forward_pass(graph, hidden.recomputed)
