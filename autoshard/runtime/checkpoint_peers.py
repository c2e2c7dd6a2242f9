"""Keeps a job's processes in step while they save and restore, so that they fail together.

It talks through the coordinator and not the devices, so it can run beside a training step.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

import jax

from autoshard.capture import compat
from autoshard.errors import ShardingError

# How long one process may take longer than another to read or write its shards.
TIMEOUT_SECONDS = 3600

_rounds = itertools.count()


class _PeerError(ShardingError):
    """An error that the other processes have already heard of."""


def exchange(value: Any = None) -> list[Any]:
    """Waits for all processes and returns the value of each, or raises the first one's error."""
    messages = _send({"value": value})
    for index, message in enumerate(messages):
        if "error" in message:
            raise _PeerError(f"{message['error']} (Found by process {index}.)")
    return [message["value"] for message in messages]


@contextlib.contextmanager
def sharing_errors() -> Iterator[None]:
    """If the block fails, the others raise its error too, at their next `exchange`."""
    try:
        yield
    except _PeerError:
        raise
    except Exception as error:
        _send({"error": str(error) if isinstance(error, ShardingError) else repr(error)})
        raise


def _send(message: dict[str, Any]) -> list[dict[str, Any]]:
    client, index = compat.coordination_client(), jax.process_index()
    if client is None or jax.process_count() == 1:
        return [message]
    number = next(_rounds)
    prefix = "autoshard/checkpoint"
    try:
        client.key_value_set(f"{prefix}/{number}/{index}", json.dumps([index, message]))
        client.wait_at_barrier(f"{prefix}/{number}", TIMEOUT_SECONDS * 1000)
        found = client.key_value_dir_get(f"{prefix}/{number}/")
        client.key_value_delete(f"{prefix}/{number - 1}/{index}")  # All have read it by now.
    except jax.errors.JaxRuntimeError as error:
        raise _PeerError(
            "Another process has ended or did not take part. Every process must make the same "
            f"calls to save and restore. The coordinator says: {error}"
        ) from error
    return [message for _, message in sorted(json.loads(text) for _, text in found)]
