"""Writes a graph again with each value in its form."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax import lax

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.origin import Origin
from autoshard.ir.resizing import resized
from autoshard.ir.rewriting import without_dead_ops
from autoshard.passes.analysis.flow import Node
from autoshard.passes.forms import blockwise, positions
from autoshard.passes.forms.converter import Converter
from autoshard.passes.forms.dimensions import JOINS
from autoshard.passes.forms.holding import Holding
from autoshard.passes.forms.joins import JoinWriter
from autoshard.passes.forms.masks import Mask
from autoshard.passes.forms.reshapes import reordering_reshape
from autoshard.passes.forms.writer import Source
from autoshard.rules.gather_scatter import read_indexing
from autoshard.rules.rule import dim_of

_COMBINE = {"sum": lax.add, "max": lax.max, "min": lax.min}


def _conv_groups(op: Op, kernel: Value) -> dict[str, int]:
    """A convolution's counts of groups, which padding may have added to."""
    features = op.params["dimension_numbers"].rhs_spec[0]
    before, after = op.inputs[1].shape[features], kernel.shape[features]
    counts = {name: op.params[name] for name in ("feature_group_count", "batch_group_count")}
    return {name: count * after // before for name, count in counts.items() if count > 1}


def _shape_params(op: Op, operands: Sequence[Value], result: Value) -> dict[str, Any]:
    """The parameters that change with an operation's shapes, beside those that `resized` knows."""
    match op.name:
        case "gather" | "slice":
            name = "slice_sizes" if op.name == "gather" else "limit_indices"
            ends = zip(op.params[name], op.inputs[0].shape, operands[0].shape, strict=True)
            return {name: tuple(size if end == length else end for end, length, size in ends)}
        case "iota":
            return {"shape": result.shape}
        case "random_bits":
            return {"shape": result.shape[len(operands[0].shape) :]}
        case "conv_general_dilated":
            return _conv_groups(op, operands[1])
    return {}


class _Rewriter:
    """Rewrites one graph or region."""

    def __init__(self, holding: Holding, origin: Origin) -> None:
        self._holding, self._out = holding, Converter(holding, origin)
        self._joins = JoinWriter(self._out)

    def run(self, graph: Graph, is_step: bool = False) -> Graph:
        out = self._out
        inputs = tuple(map(out.like, graph.inputs))
        for old, new in zip(graph.inputs, inputs, strict=True):
            out.bind(old, new)
        for op in graph.ops:
            out.origin = op.origin
            for old, new in zip(op.outputs, self._rewrite(op), strict=True):
                out.bind_result(old, new)
        outputs = [out.operand(graph, index, old) for index, old in enumerate(graph.outputs)]
        if is_step:
            outputs = list(map(out.whole_where_padded, graph.outputs, outputs))
        return without_dead_ops(Graph(inputs, tuple(out.ops), tuple(outputs)))

    def _rewrite(self, op: Op) -> Sequence[Value]:
        holding, out = self._holding, self._out
        node, along = holding.nodes.get(op), holding.along.get(op)
        if along and op.name in JOINS:
            return [self._joins.write(op, number) for number in range(len(op.outputs))]
        operands = [out.operand(op, index, old) for index, old in enumerate(op.inputs)]
        if node is None or not (along or holding.has_forms(node)):
            return self._unchanged(op, operands)
        if along and op.name == "conv_general_dilated":
            return self._convolution(op, node, along[0], operands)
        if along:
            return self._in_blocks(op, along[0], operands[0])
        if holding.is_reordered(node):
            return out.call(reordering_reshape(holding, node), *operands)
        forms = holding.made_in(op.outputs[0])
        if op.name == "iota" and not positions.counts_in_order(op, forms):
            return out.call(functools.partial(positions.iota_in, op, forms))
        if op.name == "random_bits" and not positions.keeps_its_bits(op, forms):
            return out.call(functools.partial(positions.random_bits_in, op, forms), *operands)
        return self._summed_over_copies(node, self._resized(op, operands))

    def _unchanged(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        """An operation whose parameters hold no shape that has changed."""
        regions = op.regions
        if op.name != "shard_map":
            regions = tuple(_Rewriter(self._holding, op.origin).run(each) for each in regions)
        results = tuple(map(self._out.like, op.outputs))
        self._out.ops.append(op.rewired(tuple(operands), results, regions))
        return results

    def _resized(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        results = tuple(map(self._out.like, op.outputs))
        params = _shape_params(op, operands, results[0])
        if op.name in positions.INDEXING:
            how, forms = read_indexing(op), self._holding.needed[op, 0]
            if any(forms[dim] for dim in how.targets):
                moved = functools.partial(positions.indices_into, op, how, forms)
                (operands[1],) = self._out.call(moved, operands[1])
            params |= {"unique_indices": False, "indices_are_sorted": False}
        new = resized(op, operands, results)
        self._out.ops.append(dataclasses.replace(new, params={**new.params, **params}))
        return results

    def _summed_over_copies(self, node: Node, results: Sequence[Value]) -> Sequence[Value]:
        """Finishes a reduction over a shared factor, of which each copy has made only its part."""
        sharing = self._holding.sharing(node)
        if sharing is None or sharing.shared not in node.rule.reductions:
            return results
        form = self._holding.factor_forms(node)[sharing.shared]
        assert form is not None
        combine, finished = _COMBINE[node.rule.reductions[sharing.shared]], []
        for old, new, dims in zip(node.outputs, results, node.rule.results, strict=True):
            dim = dim_of(dims, sharing.major)
            if dim is not None and not any(sharing.shared in own for own in dims):
                new = self._out.across_copies(old, new, dim, form.rows, combine)
            finished.append(new)
        return finished

    def _in_blocks(self, op: Op, dim: int, x: Value) -> Sequence[Value]:
        """A cumulative operation or `top_k`."""
        is_scan, forms = op.name in blockwise.SCANS, self._holding.needed[op, 0]
        if forms[dim] is not None:
            reduction = blockwise.SCANS[op.name][1] if is_scan else "max"
            x = self._out.masked(x, forms, Mask(dim, reduction))
        function = blockwise.scan_in_blocks if is_scan else blockwise.top_k_in_blocks
        blocks = self._holding.blocks(op.inputs[0], dim)
        return self._out.call(functools.partial(function, op, blocks), x)

    def _convolution(
        self, op: Op, node: Node, dim: int, operands: Sequence[Value]
    ) -> Sequence[Value]:
        out, blocks, (x, kernel) = self._out, self._holding.blocks(op.inputs[0], dim), operands
        _, split = self._holding.sides_along(node, dim)
        splits_kernel, kernel_forms = split.array == 1, self._holding.needed[op, 1]
        size = (kernel if splits_kernel else out.like(op.outputs[0])).shape[split.dim]
        place = op.params["dimension_numbers"].lhs_spec.index(dim)
        window = blockwise.Window(op, place, splits_kernel, size, blocks)
        zero = Value.scalar(0, x.dtype)
        x = out.take([Source(x, blocks)], dim, window.input_elements(), blocks, zero)
        if splits_kernel and kernel_forms[split.dim] is not None:
            kernel = out.masked(kernel, kernel_forms, Mask(split.dim, "sum"))
        first, params = len(out.ops), {**op.params, **_conv_groups(op, kernel)}
        results = out.call(functools.partial(window.convolve, params), x, kernel)
        out.ops[first:] = [
            new.marked(in_blocks=True) if new.name == op.name else new for new in out.ops[first:]
        ]
        return results


def in_forms(graph: Graph, holding: Holding, definition: Origin) -> Graph:
    """The step's graph, computing the same results from values that are held as `holding` says."""
    return _Rewriter(holding, definition).run(graph, is_step=True)
