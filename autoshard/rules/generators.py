"""Operations whose elements depend on their position: iota and random numbers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from autoshard.ir.graph import Op
from autoshard.ir.operations import Intrinsic
from autoshard.ir.placement import Shape
from autoshard.rules.registry import falling_back, rule_for
from autoshard.rules.rule import LocalView, Rule, along, over_leading

_THREEFRY_KEY = "key<fry>"


@rule_for("constant")
def _constant(op: Op) -> Rule:
    return over_leading(op, 0)


@rule_for("empty2", Intrinsic.EMPTY_ARRAY)
def _alike_everywhere(op: Op) -> Rule:
    return along(op)


@rule_for("iota")
def _iota(op: Op) -> Rule:
    dim = op.params["dimension"]

    def local(view: LocalView) -> Any:
        if not view.results[0].dims[dim]:
            return view.bind(shape=view.result_shape())
        counted = lax.broadcasted_iota(np.int32, view.result_shape(), dim) + view.result_offset(dim)
        return counted.astype(view.op.outputs[0].dtype)

    return along(op, local=local)


def _flat_positions(positions: Sequence[Any], whole: Shape) -> tuple[Any, Any]:
    """High and low words of each element's row-major index."""
    high = low = jnp.zeros_like(positions[0])
    for dim, position in enumerate(positions):
        stride_high, stride_low = map(np.uint32, divmod(math.prod(whole[dim + 1 :]), 2**32))
        step = position * stride_low
        low += step
        if math.prod(whole) > 2**32:
            carry = (low < step).astype(np.uint32)
            high += position * stride_high + lax.mulhi(position, stride_low) + carry
    return high, low


def bits_at(keys: Any, positions: Sequence[Any], whole: Shape, dtype: np.dtype) -> Any:
    """Some of the random bits of an array. Threefry hashes each element's index on its own.

    Args:
        positions: For each dimension of `whole`, where along it each wanted element lies.
    """
    shape, words = positions[0].shape, jax.random.key_data(keys)
    key_words = (lax.broadcast_in_dim(words[..., i], shape, range(keys.ndim)) for i in (0, 1))
    first, second = threefry2x32_p.bind(*key_words, *_flat_positions(positions, whole))
    if dtype.itemsize == 8:
        return first.astype(dtype) << np.uint64(32) | second.astype(dtype)
    return (first ^ second).astype(dtype)


def _local_bits(view: LocalView, keys: Any) -> Any:
    if not any(view.results[0].dims[keys.ndim :]):
        return view.bind(keys)
    shape, (result,) = view.result_shape(), view.op.outputs
    positions = [
        lax.broadcasted_iota(np.uint32, shape, dim) + jnp.uint32(view.result_offset(dim))
        for dim in range(keys.ndim, len(shape))
    ]
    return bits_at(keys, positions, result.shape[keys.ndim :], result.dtype)


def _unless_other_generator(op: Op, rule: Rule) -> Rule:
    """Other generators give other bits for a batch of keys than for each key alone."""
    if str(op.inputs[0].dtype) == _THREEFRY_KEY:
        return rule
    return falling_back(
        op, f"only threefry keys make shards of random bits, not {op.inputs[0].dtype}"
    )


@rule_for("random_bits")
def _random_bits(op: Op) -> Rule:
    if op.attributes.draws_whole_stream:
        return falling_back(op, "jax_threefry_partitionable is off")
    if len(op.outputs) > 1:
        return falling_back(op, "several streams of random bits are generated whole")
    return _unless_other_generator(op, along(op, local=_local_bits))


@rule_for("random_split", "random_gamma")
def _from_each_key(op: Op) -> Rule:
    """Only the keys' own dimensions split: each key is spread over the whole of the rest."""
    return _unless_other_generator(op, over_leading(op, len(op.inputs[0].shape)))


@rule_for("random_fold_in")
def _fold_in(op: Op) -> Rule:
    return _unless_other_generator(op, along(op))


@rule_for("random_seed", "random_clone", "random_gamma_grad")
def _elementwise(op: Op) -> Rule:
    return along(op)


@rule_for("random_wrap", "random_unwrap")
def _key_words(op: Op) -> Rule:
    return over_leading(op, min(len(op.inputs[0].shape), len(op.outputs[0].shape)))
