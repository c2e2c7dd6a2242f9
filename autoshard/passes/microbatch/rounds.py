"""Brings a step down to as few rounds of couplings as it can have, by placing it again."""

from collections.abc import Callable, Collection, Sequence

from autoshard.ir.graph import Value
from autoshard.ir.leaves import Leaf
from autoshard.passes.flow import Flow
from autoshard.passes.layout import Layout
from autoshard.passes.microbatch.couplings import Couplings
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
