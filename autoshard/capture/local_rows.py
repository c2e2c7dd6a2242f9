"""The mark that `local_batch` puts on an array."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class LocalRows:
    """One process's rows of an array of the batch.

    Attributes:
        name: Its path in the batch, for messages.
        fill: What pads it, or None if it may not be padded.
        buckets: The sizes to pad to, if the user chose them.
    """

    rows: Any
    name: str
    shape: tuple[int, ...]
    dtype: Any
    fill: Any
    buckets: tuple[int, ...] | None

    weak_type = False
