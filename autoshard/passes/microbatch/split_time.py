"""Makes micro-batches one more axis on the batch's rows."""

import dataclasses

from autoshard.ir.placement import Placement, divides, group_size
from autoshard.passes.compilation import Compilation


def split_time(step: Compilation) -> None:
    """Adds time to the constraint on each array of the batch.

    Each device cuts its own rows, so micro-batches move no data.

    Input: the batch's constraints, and `step.microbatches`.
    Output: `step.constraints`, from which time spreads like any other axis.
    Example: `[dp, -]` becomes `[dp*<micro-batch>, -]`.
    """
    for index, dim in step.inputs.batch.items():
        node = step.flow.nodes[index]
        given = step.constraints[node]
        parts = group_size(step.with_time(given.dims[dim]), step.sizes)
        if not divides(node.outputs[0].shape[dim], parts):
            continue  # It has a single row, which all micro-batches share.
        timed = Placement(given.dims).with_dim(dim, step.with_time(given.dims[dim]))
        step.constraints[node] = dataclasses.replace(given, dims=timed.dims)
