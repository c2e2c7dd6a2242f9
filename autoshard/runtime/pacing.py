"""Keeps the host from running too far ahead of the devices.

With 32 programs queued XLA:CPU deadlocks, and elsewhere queued results would fill the memory.
"""

import collections
import itertools
from collections.abc import Sequence

import jax

RUNS_AHEAD = 8
"""A guess, well short of that deadlock."""

_tokens: collections.deque[jax.Array] = collections.deque()
_calls = itertools.count(1)


def note_task(token: jax.Array, window: int) -> None:
    """Waits for the task issued `window` earlier. A token is a result that nothing donates."""
    _tokens.append(token)
    while len(_tokens) > window:
        _tokens.popleft().block_until_ready()


def note_call(results: Sequence[jax.Array]) -> None:
    """Waits for a whole step now and then, since the next call may donate all of its results."""
    if next(_calls) % RUNS_AHEAD == 0:
        jax.block_until_ready(results[:1])
