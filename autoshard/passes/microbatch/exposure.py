"""Rewrites a step until its values of the whole batch, and its effects, lie outside the loops and
branches that run for each micro-batch.
"""

from collections.abc import Callable

from autoshard.errors import CouplingError
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.origin import Phase
from autoshard.ir.rewriting import without_dead_ops
from autoshard.passes.microbatch.couplings import HiddenCouplings
from autoshard.passes.microbatch.fission import find_tail, split, split_off_effects
from autoshard.passes.microbatch.unroll import MOST_ITERATIONS, can_unroll, is_derivative, unroll


class Exposer:
    """Rewrites the innermost control flow that hides something. What is further out comes later."""

    def __init__(self, hidden: HiddenCouplings) -> None:
        self._hidden = hidden
        self.notes: list[str] = []

    def _errors(self, op: Op) -> list[Callable[[str], CouplingError]]:
        """For each value of the whole batch that is needed directly in the op's regions."""
        users = {user for region in op.regions for user in (region, *region.ops)}
        return [error for (user, _), error in self._hidden.enclosed.items() if user in users]

    def _must_change(self, op: Op) -> bool:
        return op in self._hidden.repeating_effects or bool(self._errors(op))

    def _waiting_inputs(self, op: Op) -> list[Value]:
        """Its regions' inputs that come only after a sum over the batch, or that carry one."""
        hidden, skipped = self._hidden, int(op.name == "cond")
        positions = [i - skipped for i in range(len(op.inputs)) if (op, i) in hidden.waiting]
        if op.name == "scan":
            slots = [
                i for i in range(op.params["carried"]) if (op.regions[0], i) in hidden.enclosed
            ]
            positions += [op.params["constants"] + slot for slot in slots]
        return [region.inputs[position] for region in op.regions for position in positions]

    def _split(self, op: Op) -> list[Op] | None:
        if op.name not in ("scan", "cond"):
            return None
        hidden, inside = self._hidden, [inner for region in op.regions for inner in region.ops]
        waiting = {user for user, _ in hidden.enclosed}
        first = [inner for inner in inside if inner in waiting or inner.effectful]
        tail = find_tail(op, first, self._waiting_inputs(op))
        if not (tail.ops or tail.values) or not hidden.on_rows.isdisjoint(tail.ops):
            return None
        # Unrolled, a coupling's recomputation can merge with the forward pass.
        is_coupling = not hidden.serving.isdisjoint(tail.ops)
        return None if is_coupling and can_unroll(op) else split(op, tail)

    def _split_barrier(self, op: Op) -> list[Op]:
        late = [i for i in range(len(op.inputs)) if (op, i) in self._hidden.waiting]
        early = [i for i in range(len(op.inputs)) if i not in late]
        parts = ([(op.inputs[i], op.outputs[i]) for i in part] for part in (early, late))
        return [op.rewired(*zip(*pairs, strict=True)) for pairs in parts] if late else [op]

    def _refusal(self, op: Op) -> CouplingError:
        where = f"inside a {op.name}, which cannot be split in two passes"
        if op.name == "scan":
            where = f"inside a scan of more than {MOST_ITERATIONS} iterations"
        if errors := self._errors(op):
            return errors[0](where)
        inside = op.inner_ops()
        effect = next(inner for inner in inside if inner.effectful and not inner.regions)
        return CouplingError(
            f"{effect.origin.source}: {effect.name} must run once, but work on single examples "
            f"needs its result {where}. Call it before the {op.name}, or do without micro-batches."
        )

    def _note(self, op: Op, outcome: str) -> None:
        cause = "it sums over the whole batch" if self._errors(op) else "its effects must run once"
        if op.phase is not Phase.BACKWARD:
            self.notes.append(f"The {op.name} at {op.origin.source} {outcome}, since {cause}")

    def rewrite(self, graph: Graph) -> Graph:
        """`graph` itself if nothing in it has to change."""
        ops: list[Op] = []
        unrolled = set()
        # A forward loop is unrolled with its derivative, whose recomputation then merges with it.
        loops = [op for op in graph.ops if op.regions and self._errors(op)]
        unsplit = [op for op in loops if can_unroll(op) and not self._split(op)]
        twins = [op for op in loops if any(is_derivative(other, op) for other in unsplit)]
        for op in graph.ops:
            regions = op.regions if op.name == "shard_map" else tuple(map(self.rewrite, op.regions))
            if regions != op.regions:
                ops.append(op.rewired(op.inputs, regions=regions))
            elif op.name == "optimization_barrier":
                ops += self._split_barrier(op)
            elif not (regions and (self._must_change(op) or self._waiting_inputs(op))):
                ops.append(op)
            elif op not in twins and (parts := self._split(op)):
                ops += parts
            elif not self._must_change(op):  # It waits for the sum, at the cost of a second pass.
                ops.append(op.marked(may_wait=True))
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
        rewritten = graph.with_ops(ops)
        return unroll(rewritten, unrolled) if unrolled else without_dead_ops(rewritten)
