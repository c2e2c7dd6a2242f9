"""Operations along a split dimension, as work on each block and a small exchange between blocks."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from autoshard.ir.forms import FILLED
from autoshard.ir.graph import Op, Value
from autoshard.ir.origin import Phase
from autoshard.passes.forms.dimensions import Side
from autoshard.passes.forms.masks import identity_of

SCANS: dict[str, tuple[Callable[..., Any], str]] = {
    "cumsum": (lax.add, "sum"),
    "cumprod": (lax.mul, "product"),
    "cummax": (lax.max, "max"),
    "cummin": (lax.min, "min"),
    "cumlogsumexp": (jnp.logaddexp, "max"),
}
"""How each combines two totals, and the reduction whose identity it has."""

_MOST_SPATIAL_DIMS = 2
"""Blocks are one more, and cuDNN takes three."""


def _conv_sides(side: Side, from_data: Container[Value]) -> list[Side]:
    """The input's spatial dimension, and the result's or the kernel's.

    A kernel's gradient is a convolution whose own kernel is the cotangent, and has the tokens.
    """
    node = side.node
    assert node.op is not None
    specs = node.op.params["dimension_numbers"]
    if side.dim not in specs[side.array][2:] or len(specs[0]) - 2 > _MOST_SPATIAL_DIMS:
        return []
    place = specs[side.array].index(side.dim)
    lhs, rhs, result = (Side(node, array, spec[place]) for array, spec in enumerate(specs))
    is_kernel_gradient = node.phase is Phase.BACKWARD and rhs.value in from_data
    sides = [lhs, rhs if is_kernel_gradient else result]
    return sides if side in sides and all(s.value.shape[s.dim] > 1 for s in sides) else []


def blocked_sides(side: Side, blocks: int, from_data: Container[Value]) -> list[Side]:
    """The dimensions that are split if the node works on blocks along `side`; none if it can't."""
    node, length = side.node, side.value.shape[side.dim]
    assert node.op is not None
    if node.name == "conv_general_dilated":
        return _conv_sides(side, from_data)
    is_real = not jnp.issubdtype(side.value.dtype, jnp.complexfloating)
    if node.name in SCANS and length > blocks and is_real:
        return [Side(node, 0, side.dim), Side(node, 1, side.dim)]
    if node.name == "top_k" and side.array == 0 and 2 * node.op.params["k"] * blocks <= length:
        return [side]
    return []


def _in_blocks(x: Any, dim: int, blocks: int) -> Any:
    return x.reshape(*x.shape[:dim], blocks, x.shape[dim] // blocks, *x.shape[dim + 1 :])


def _merged(x: Any, dim: int) -> Any:
    return x.reshape(*x.shape[:dim], x.shape[dim] * x.shape[dim + 1], *x.shape[dim + 2 :])


def scan_in_blocks(op: Op, blocks: int, x: Any) -> Any:
    """Each block scans its own elements, and takes in the total of the blocks before it."""
    dim, reverse = op.params["axis"], op.params["reverse"]
    scan, (combine, reduction) = getattr(lax, op.name), SCANS[op.name]
    own = scan(_in_blocks(x, dim, blocks), dim + 1, reverse)
    totals = lax.index_in_dim(own, 0 if reverse else -1, dim + 1)
    shift = [(0, 0, 0)] * totals.ndim
    shift[dim] = (-1, 1, 0) if reverse else (1, -1, 0)
    before = scan(lax.pad(totals, identity_of(reduction, x.dtype), shift), dim, reverse)
    return _merged(combine(own, jnp.broadcast_to(before, own.shape)), dim)


def top_k_in_blocks(op: Op, blocks: int, x: Any) -> tuple[Any, Any]:
    """The best of each block's best. Equal elements still come in the order of their indices."""
    dim, k = op.params["axis"], op.params["k"]
    values, indices = lax.top_k(_in_blocks(x, dim, blocks), k, axis=dim + 1)
    indices += lax.broadcasted_iota(indices.dtype, indices.shape, dim) * (x.shape[dim] // blocks)
    best, places = lax.top_k(_merged(values, dim), k, axis=dim)
    return best, jnp.take_along_axis(_merged(indices, dim), places, dim, mode="clip")


class Window(NamedTuple):
    """A convolution along one spatial dimension, whose kernel or result is held in blocks.

    Attributes:
        place: The dimension's place in the convolution's dimension numbers.
        size: The length of the kernel or result, as it is held.
    """

    op: Op
    place: int
    splits_kernel: bool
    size: int
    blocks: int

    def input_elements(self) -> np.ndarray:
        """What each block reads of the input, edges included, one block after the other."""
        params, spatial = self.op.params, self.place - 2
        arrays = (*self.op.inputs, *self.op.outputs)
        specs = params["dimension_numbers"]
        length, kernel, result = (
            v.shape[s[self.place]] for v, s in zip(arrays, specs, strict=True)
        )
        step, other_step = params["window_strides"][spatial], params["rhs_dilation"][spatial]
        other = kernel
        if self.splits_kernel:
            step, other_step, other = other_step, step, result
        block = self.size // self.blocks
        reach = np.arange((block - 1) * step + (other - 1) * other_step + 1)
        starts = np.arange(self.blocks) * block * step - params["padding"][spatial][0]
        element, gap = np.divmod((starts[:, None] + reach).ravel(), params["lhs_dilation"][spatial])
        return np.where((gap == 0) & (element >= 0) & (element < length), element, FILLED)

    def convolve(self, params: dict[str, Any], x: Any, kernel: Any) -> Any:
        """The convolution with the blocks as one more spatial dimension, the first."""
        specs, spatial = params["dimension_numbers"], self.place - 2
        x_dim, kernel_dim, result_dim = (spec[self.place] for spec in specs)

        def widened(spec: tuple[int, ...]) -> tuple[int, ...]:
            moved = [dim + (dim >= spec[self.place]) for dim in spec]
            return (*moved[:2], spec[self.place], *moved[2:])

        def settings(name: str, neutral: Any, is_done: bool = False) -> tuple[Any, ...]:
            given = enumerate(params[name])
            return (neutral, *(neutral if is_done and i == spatial else each for i, each in given))

        result = lax.conv_general_dilated(
            _in_blocks(x, x_dim, self.blocks),
            _in_blocks(kernel, kernel_dim, self.blocks if self.splits_kernel else 1),
            settings("window_strides", 1),
            settings("padding", (0, 0), is_done=True),
            settings("lhs_dilation", 1, is_done=True),
            settings("rhs_dilation", 1),
            lax.ConvDimensionNumbers(*map(widened, specs)),
            params["feature_group_count"],
            params["batch_group_count"],
            params["precision"],
            params["preferred_element_type"],
        )
        return _merged(result, result_dim)
