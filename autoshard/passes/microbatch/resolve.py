"""Brings a step down to one coupling in a row or none, so that two passes are exact."""

from autoshard.passes.compilation import Compilation
from autoshard.passes.microbatch.couplings import Couplings
from autoshard.passes.microbatch.exposure import Exposer
from autoshard.passes.microbatch.recomputed import keep_from_forward_pass
from autoshard.passes.sharding.propagate import layout_under


def _shallowest(step: Compilation) -> Couplings:
    """Moves cheap work to the whole batch where that saves a pass. Stops at what is hidden."""
    splits = step.splits
    couplings = first = Couplings(step, step.layout)
    if not couplings.hidden and couplings.depth > 1:
        splits = couplings.whole_between_couplings(splits)
        couplings = Couplings(step, layout_under(step, splits))
        if not couplings.hidden and couplings.depth > 1:
            raise first.too_deep()
    if couplings.hidden or not couplings.depth:
        return couplings
    if whole := couplings.whole_metrics(splits, is_staged=step.request.pipeline is not None):
        other = Couplings(step, layout_under(step, whole))
        if other.hidden or other.depth < couplings.depth:
            return other
    return couplings


def resolve_couplings(step: Compilation) -> bool:
    """Makes the values of the whole batch reachable in two passes, or raises `CouplingError`.

    Input: `step.layout`, with time as an axis.
    Output: a layout that may run cheap work on the whole batch; or a rewritten graph, and True.
    Example: a scan whose body prints a mean over the batch becomes one scan for each micro-batch
    and one that runs once and prints.
    """
    couplings = _shallowest(step)
    if (hidden := couplings.hidden) is None:
        step.layout = couplings.layout
        return False
    if hidden.enclosed or hidden.repeating_effects or hidden.waiting:
        exposer = Exposer(hidden)
        step.start_over(exposer.rewrite(step.graph))
        step.notes += exposer.notes
    else:
        step.start_over(keep_from_forward_pass(step.graph, hidden.recomputed))
    return True
