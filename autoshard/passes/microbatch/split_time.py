"""Makes micro-batches one more axis on the batch's rows."""

import dataclasses

from autoshard.errors import ShardingError
from autoshard.ir.placement import Placement, divides, group_size
from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.batch import count_rows
from autoshard.passes.compilation import Compilation


def split_time(step: Compilation) -> None:
    """Adds time to the constraint on each array of the batch.

    Each device cuts its own rows, so micro-batches move no data.

    Input: the batch's constraints, and `step.microbatches`.
    Output: `step.constraints`, from which time spreads like any other axis.
    Example: `[dp, -]` becomes `[dp*<micro-batch>, -]`.
    """
    rows, count = count_rows(step.graph.inputs, step.inputs.batch), step.sizes[TIME]
    for index, dim in step.inputs.batch.items():
        node = step.flow.nodes[index]
        given = step.constraints[node]
        devices = group_size(given.dims[dim], step.sizes)
        if not divides(rows, devices * count):
            raise ShardingError(
                f"The batch does not divide: {step.inputs.leaves[index].name} has {rows} rows, "
                f"{rows // devices} for each device, which do not make {count} micro-batches. Use "
                f"a number that divides {rows // devices}, or a batch that is a multiple of "
                f"{devices * count}."
            )
        timed = Placement(given.dims).with_dim(dim, step.with_time(given.dims[dim]))
        step.constraints[node] = dataclasses.replace(given, dims=timed.dims)
