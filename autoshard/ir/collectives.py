"""The operations that change a placement, and what they send."""

import enum


class Move(enum.StrEnum):
    """Operation names in a per-device program. Each has the parameter `axes`."""

    ALL_GATHER = "all-gather"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_REDUCE = "all-reduce"
    ALL_TO_ALL = "all-to-all"
    PERMUTE = "collective-permute"
    KEEP_SHARD = "keep-shard"  # Slices out the device's own part.
    KEEP_ON_FIRST = "keep-on-first"  # Zeroes all copies but one, which makes a partial sum.


COLLECTIVES = frozenset(Move) - {Move.KEEP_SHARD, Move.KEEP_ON_FIRST}


def ring_traffic(kind: str, result_bytes: float, devices: int) -> float:
    """Bytes that one device sends, with ring algorithms, for one result of its own."""
    if kind not in COLLECTIVES:
        return 0.0
    if kind == Move.PERMUTE:
        return result_bytes
    if kind == Move.REDUCE_SCATTER:
        return result_bytes * (devices - 1)
    return result_bytes * (devices - 1) / devices * (2 if kind == Move.ALL_REDUCE else 1)
