"""cuDNN's fused attention, as `jax.nn.dot_product_attention(implementation="cudnn")` calls it.

It splits over rows and heads. Query heads are a compound of the key-value head that they share
and their place in its group. Splitting a group leaves the gradients of keys and values partial, as
splitting what a bias is broadcast along leaves the bias's. In a ring it splits over the sequence
too, which is then its first factor.
"""

import math
from collections.abc import Hashable

from autoshard.ir.graph import Op
from autoshard.rules.registry import falling_back, rule_for
from autoshard.rules.rule import Labels, Rule, rule_from_labels

FORWARD = "dot_product_attention_fwd_wrapper"
BACKWARD = "dot_product_attention_bwd_wrapper"

_ROWS, _KV_HEADS, _GROUP, _BLOCKS = "rows", "kv_heads", "group", "blocks"
_HEADS: list[Hashable] = [_KV_HEADS, _GROUP]
_HEADS_FIRST = 1  # The layout BNTH; 0 is BTNH.
_OFFSETS_AND_PAGE_TABLES = slice(6, 10)


def heads_dim(op: Op, rank: int = 4) -> int:
    """Of its arrays of this rank. The statistics, of rank 3, have heads first in either layout."""
    return 1 if rank == 3 or op.params["layout"] == _HEADS_FIRST else 2


def sequence_dim(op: Op, rank: int = 4) -> int:
    return 3 - heads_dim(op, rank)


def is_causal(op: Op) -> bool:
    return bool(op.params["mask_type"].name == "CAUSAL")


def ring_blocks(op: Op) -> int:
    """The most devices that could form a ring. It takes no bias, lengths or window.

    JAX trains only on even lengths, and under a causal mask each device has two blocks.
    """
    queries, keys = (value.shape[sequence_dim(op)] for value in op.inputs[:2])
    if op.params["sliding_window_length"] or any(value.size for value in op.inputs[3:10]):
        return 1
    is_possible = queries == keys if is_causal(op) else op.params["mask_type"].name == "NO_MASK"
    blocks, left_over = divmod(math.gcd(queries, keys), 4 if is_causal(op) else 2)
    return blocks if is_possible and not left_over else 1


def _why_whole(op: Op) -> str | None:
    if op.params["dropout_rate"]:
        return "cuDNN would draw the same dropout mask on each device"
    if op.params.get("score_mod") is not None:
        return "cuDNN's score_mod may depend on the row and the head"
    if any(math.prod(value.shape) for value in op.inputs[_OFFSETS_AND_PAGE_TABLES]):
        return "cuDNN's packed and paged layouts index across rows"
    return None


@rule_for(FORWARD, BACKWARD)
def _fused_attention(op: Op) -> Rule:
    if reason := _why_whole(op):
        return falling_back(op, f"{reason}; use local_map")
    shapes = [value.shape for value in op.inputs]
    head_dim = heads_dim(op)
    along: list[Hashable] | None = [_BLOCKS] if op.attributes.in_ring else None
    rows, heads, kv_heads = shapes[0][0], shapes[0][head_dim], shapes[1][head_dim]

    def by_row_and(head: Hashable | list[Hashable]) -> Labels:
        return [_ROWS, *(head if dim == head_dim else along for dim in (1, 2)), None]

    query, key = by_row_and(_HEADS), by_row_and(_KV_HEADS)
    statistics: Labels = [_ROWS, _HEADS, along]
    bias: Labels = [None]
    if len(shapes[3]) == 4:
        if shapes[3][0] not in (1, rows) or shapes[3][1] not in (1, heads):
            return falling_back(op, "cuDNN's bias must have one row and head, or all of them")
        bias = [_ROWS, _HEADS if shapes[3][1] > 1 else None, None, None]
    operands: list[Labels] = [query, key, key, bias, [_ROWS], [_ROWS], *[[None]] * 4]
    results, summed = [query, statistics], {}
    if op.name == BACKWARD:
        operands += [statistics, query, query]
        results = [query, key, key, bias]
        summed = dict.fromkeys((_ROWS, _KV_HEADS, _GROUP), "sum")
    blocks = {_BLOCKS: ring_blocks(op)} if along else {}
    return rule_from_labels(
        op,
        operands,
        results[: len(op.outputs)],
        reduce=summed,
        lengths=blocks | {_KV_HEADS: kv_heads, _GROUP: heads // kv_heads},
        is_opaque=True,
    )
