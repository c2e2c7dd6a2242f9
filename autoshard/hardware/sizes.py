"""Amounts of memory, as people write them."""

import math
import numbers
import re

from autoshard.errors import ShardingError

_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)\s*(?:([kmgtp])(i?))?b?", re.ASCII)


def parse_bytes(size: object, what: str = "A size") -> int:
    """Takes a number of bytes, or text like "80GB" (powers of 1000) or "16 GiB" (of 1024)."""
    count = math.nan
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = float(size) if size < 1e30 else math.inf
    elif isinstance(size, str) and (
        match := _SIZE.fullmatch(size[:64].strip().lower().replace("_", ""))
    ):
        number, prefix, binary = match.groups()
        power = "kmgtp".index(prefix) + 1 if prefix else 0
        count = float(number) * (1024 if binary else 1000) ** power
    if not 1 <= count < 1e30:
        raise ShardingError(
            f"{what} must be a positive number of bytes, or text like '80GB' or '16 GiB', "
            f"not {size!r:.80}."
        )
    return round(count)
