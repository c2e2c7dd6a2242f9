"""Turns strategies, Flax metadata and earlier plans into constraints."""

from autoshard.ir.placement import Constraint, Placement
from autoshard.passes.compilation import Compilation
from autoshard.passes.handlers import handler_for
from autoshard.passes.request import Request
from autoshard.passes.sharding.annotations import Annotations


def _still_fits(annotation: Constraint, kept: Placement, request: Request) -> bool:
    """Whether a stored placement meets an annotation. FSDP may add its axes to any."""
    added = set(request.storage_axes) - set(annotation.axes)
    dims = tuple(tuple(axis for axis in axes if axis not in added) for axes in kept.dims)
    return annotation.is_met_by(Placement(dims))


def _keep_stored(annotations: Annotations, request: Request) -> None:
    """Leaves inputs where earlier plans keep them, unless an annotation now says otherwise."""
    axes = tuple(axis for strategy in request.unnamed_tensor for axis in strategy.axes)
    given = annotations.open_to(axes) if axes else annotations.constraints
    for index, leaf in enumerate(annotations.inputs.leaves):
        stored = request.stored(leaf, annotations.values[index].shape)
        if stored is None or index in annotations.inputs.batch:
            continue
        if index not in given or _still_fits(given[index], stored, request):
            annotations.kept[index] = Constraint.exactly(stored)
            padded = request.split_inside(leaf, annotations.values[index].shape)
            if padded and not annotations.inputs.is_regular:
                annotations.uneven.setdefault(index, ([padded[0]], padded[1]))


def annotate(step: Compilation) -> None:
    """Constrains the inputs as each strategy's handler says.

    Input: the canonical graph, and the request.
    Output: `step.annotations`, with the flow that later passes walk, and `step.constraints`.
    Example: under `DataParallel("dp")`, the batch `f32[8,4]` becomes `f32[8,4] [dp, -]`.
    """
    request = step.request
    annotations = step.annotations = Annotations(step.graph, step.inputs, step.mesh_sizes)
    annotations.split_batch(request.batch_axes)
    for handler in sorted(map(handler_for, request.strategies), key=lambda h: not h.goes_first):
        handler.annotate(annotations)
    annotations.is_lenient = True
    for strategy in request.inherited:
        handler_for(strategy).annotate(annotations)
    annotations.apply_metadata()
    _keep_stored(annotations, request)
    step.constraints = annotations.on_nodes()
    for position, placement in enumerate(request.outputs):
        step.constraints[step.flow.outputs[position]] = Constraint.exactly(placement)
