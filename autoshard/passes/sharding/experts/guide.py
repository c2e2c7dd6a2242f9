"""Brings tokens to the experts.

The axis splits the batch too. The nodes that apply experts are decided first, so the batch's split
cannot enter them, and the change between the two is the dispatch or the combine.
"""

from collections.abc import Mapping

from autoshard.ir.graph import Value
from autoshard.ir.grouped import GROUPED_PRODUCTS, Grouped, grouped_kind
from autoshard.ir.operations import Intrinsic
from autoshard.ir.placement import divides, group_size
from autoshard.passes.analysis.flow import Node
from autoshard.passes.analysis.lineage import Lineage, is_lookup, is_product
from autoshard.passes.compilation import Compilation
from autoshard.passes.sharding.experts.leaves import STACK_OF_MATRICES
from autoshard.passes.sharding.propagation import Guide
from autoshard.rules.ragged import routed_factors
from autoshard.rules.rule import major_factor


def _guide(lineage: Lineage, dims: Mapping[Value, int], devices: int) -> Guide:
    guide, stacks = Guide(), set()
    for weight, dim in dims.items():
        maker = lineage.flow.producers[weight]
        guide.factors[maker] = major_factor(maker.rule.results[0], dim)
        for visit in lineage.visits(weight, devices, forward_only=False):
            # A lookup of each token's own copy of a weight is left to choose by cost.
            if dim in visit.factors and not is_lookup(visit.node):
                guide.factors[visit.node] = visit.factors[dim]
                stacks.add(tuple(sorted(visit.value.shape)))
        for node, factor, is_sum in lineage.gradient_path(weight, dim):
            if is_sum and is_product(node):
                guide.factors[node] = factor
    for node in lineage.flow.nodes:
        # The gradient of a ragged product's weights: no operand has their leading dimension.
        if node.name in GROUPED_PRODUCTS and tuple(sorted(node.outputs[0].shape)) in stacks:
            guide.factors.setdefault(node, major_factor(node.rule.results[0], 0))
    return guide


def _keep_rows_split(guide: Guide, parts: int) -> None:
    """Lets the batch's split through routed products. `exchange_rows` adds the experts' later."""
    for node, factor in list(guide.factors.items()):
        if node.op and node.name == Intrinsic.ROUTED_DOT:
            rows, groups = routed_factors(node.op, node.rule)
            if factor == groups and rows is not None and divides(node.rule.sizes[rows], parts):
                guide.factors[node] = rows
                if grouped_kind(node.op) is Grouped.SUM_OUTER:
                    guide.seen_as[node.outputs[0]] = 0


def guide_experts(step: Compilation) -> None:
    """Decides that the nodes which apply experts are split by expert.

    Input: `step.annotations.experts`.
    Output: a guide for each expert axis, in `step.guides`.
    Example: `einsum("ecd,edf->ecf", tokens, experts)` is split on `e`, however the tokens lie.
    """
    for axis, dims in step.annotations.experts.items():
        step.guides[axis] = _guide(step.lineage, dims, step.sizes[axis])
        if step.target.lowering == "shard_map":
            _keep_rows_split(step.guides[axis], group_size(step.batch_axes, step.sizes))


def exchange_rows(step: Compilation) -> None:
    """Splits the groups of routed products over the expert axes, which their rows are on already.

    Input: `step.splits` and `step.guides`.
    Output: splits with such an axis on both factors, so that rows travel and experts stay; a note.
    Example: `routed-dot(x [ep, -], w, keys [ep])` takes `w` as `[ep, -, -]`.
    """
    exchanged: dict[str, None] = {}
    for axis in step.annotations.experts:
        for node, factor in step.guides[axis].factors.items():
            if not (node.op and node.name == Intrinsic.ROUTED_DOT):
                continue
            (rows, groups), split = routed_factors(node.op, node.rule), list(step.splits[node])
            if rows is not None and groups is not None and factor == rows and axis in split[rows]:
                split[groups] += (axis,)
                if node.rule.fits(tuple(split), step.sizes):
                    step.splits[node], exchanged[axis] = tuple(split), None
    if exchanged:
        step.placement_notes.append(
            f"Tokens go to their experts over {'*'.join(exchanged)}. Time and traffic are for even "
            "routing, and memory is for all tokens choosing one device"
        )


def work_on_weights(lineage: Lineage, dims: Mapping[Value, int]) -> set[Node]:
    """The nodes that the expert axis may split though they hold no examples."""
    return {
        node
        for node in lineage.flow.nodes
        if lineage.is_update(node) or lineage.from_data.isdisjoint(node.inputs)
    } | {
        node
        for weight, dim in dims.items()
        for node, _, is_sum in lineage.gradient_path(weight, dim)
        if not is_sum
    }


def note_gathered_experts(step: Compilation) -> None:
    """Tells the plan of the lines that pick experts out of their stack, and so need it whole.

    Input: `step.splits`.
    Output: `step.placement_notes`.
    Example: `experts[choice]`, for a whole array of choices, gets a note with its line.
    """
    for axis, dims in step.annotations.experts.items():
        for weight, dim in dims.items():
            for node, value, _, _, factors in step.lineage.visits(weight):
                if node.op is None or (dim in factors and axis in step.splits[node][factors[dim]]):
                    continue
                if len(value.shape) >= STACK_OF_MATRICES:
                    step.placement_notes.append(
                        f"ExpertParallel gathers experts over {axis}, since "
                        f"{node.op.origin.source} picks them out of their stack. Apply them all at "
                        "once, by einsum, vmap or ragged_dot"
                    )
                break
