"""Brings a step down to as few rounds of couplings as it can have, by placing it again."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol, TypeVar

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.leaves import Leaf
from autoshard.ir.origin import Phase
from autoshard.passes.flow import Flow
from autoshard.passes.layout import Layout
from autoshard.passes.microbatch.couplings import Couplings, HiddenCouplings
from autoshard.passes.microbatch.recomputed import keep_from_forward_pass
from autoshard.passes.microbatch.unroll import MOST_ITERATIONS, can_unroll, unroll
from autoshard.passes.propagate import Splits


def with_fewest_rounds(
    flow: Flow,
    splits: Splits,
    layout_of: Callable[[Splits], Layout],
    weights: Collection[Value],
    leaves: Sequence[Leaf],
    local: bool,
    is_staged: bool,
) -> Layout:
    """A layout with one round of couplings or none. Cheap work may move to the whole batch."""

    def couplings_of(splits: Splits) -> Couplings:
        return Couplings(flow, layout_of(splits), weights, leaves, local)

    couplings = first = couplings_of(splits)
    if couplings.rounds > 1:
        splits = couplings.whole_between_rounds(splits)
        if (couplings := couplings_of(splits)).rounds > 1:
            raise first.too_many_rounds()
    if couplings.rounds and (whole := couplings.whole_metrics(splits, is_staged)):
        return min(couplings, couplings_of(whole), key=lambda each: each.rounds).layout
    return couplings.layout


def _note(op: Op) -> str:
    outcome = "is unrolled" if op.name == "scan" else "runs every branch"
    return f"The {op.name} at {op.origin.source} {outcome}, since it sums over the whole batch"


def _exposed(graph: Graph, hidden: HiddenCouplings) -> tuple[Graph, list[str]]:
    if not hidden.enclosed:
        return keep_from_forward_pass(graph, hidden.recomputed), []
    holders = {}
    for op in graph.ops:
        inside = (op, *(inner for region in op.regions for inner in region.walk()))
        if error := next((hidden.enclosed[o] for o in inside if o in hidden.enclosed), None):
            if not can_unroll(op):
                is_long = op.name == "scan"
                raise error(
                    f"inside a scan of more than {MOST_ITERATIONS} iterations"
                    if is_long
                    else f"inside a {op.name}, which cannot be split in two passes"
                )
            holders[op] = _note(op)
    notes = [note for op, note in holders.items() if op.origin.phase is not Phase.BACKWARD]
    return unroll(graph, holders), notes


class _Placed(Protocol):
    @property
    def notes(self) -> list[str]: ...


Placed = TypeVar("Placed", bound=_Placed)


def with_couplings_exposed(graph: Graph, place: Callable[[Graph], Placed]) -> tuple[Graph, Placed]:
    """Places `graph`, rewritten if scans, conds or remats hide values of the whole batch."""
    notes: dict[str, None] = {}
    while True:
        try:
            placed = place(graph)
        except HiddenCouplings as error:
            hidden = error
        else:
            placed.notes.extend(notes)
            return graph, placed
        graph, new = _exposed(graph, hidden)
        notes |= dict.fromkeys(new)
