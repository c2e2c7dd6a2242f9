"""`save` and `restore`. docs/checkpoints.md describes the format."""

import contextlib
import os
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from autoshard.checkpoint import leaves
from autoshard.checkpoint.folder import Folder, Manifest, damaged
from autoshard.checkpoint.peers import exchange, sharing_errors
from autoshard.checkpoint.tree import NamedState
from autoshard.errors import ShardingError
from autoshard.multihost.exchange import PATIENCE_SECONDS

MAX_DIFFERENCES_SHOWN = 5

_writer = ThreadPoolExecutor(1, "autoshard-save")
_pending: list["PendingSave"] = []


class PendingSave:
    """A checkpoint that may still be on its way to disk."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self._future = _writer.submit(finish)
        _pending.append(self)

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._future.done()

    def wait(self) -> None:
        """Returns once the checkpoint is complete, or raises the reason that it failed."""
        self._future.exception()  # If Ctrl-C ends this wait, the save is still pending.
        if self in _pending:
            _pending.remove(self)
        self._future.result()


def _finish_pending() -> None:
    while _pending:
        _pending[0].wait()


# `atexit` would be too late: by then Python refuses to start the threads that Orbax writes with.
threading._register_atexit(_finish_pending)  # type: ignore[attr-defined]


def save(path: str | os.PathLike[str], state: Any, *, wait: bool = True) -> PendingSave:
    """Writes `state` to the folder `path`. Every process calls it, and writes its own shards.

    A checkpoint already at `path` stays whole until the new one is complete and replaces it.

    Args:
        state: NNX objects, a TrainState, or any pytree of those, arrays, numbers and strings.
        wait: If False, it returns once the state is on the host, and the next step may donate it.
            The result's `wait()`, the next `save` or `restore`, and exit wait for the rest.
    """
    from autoshard.compat import orbax_store  # Orbax is slow to import.

    _finish_pending()
    with _reporting("write", path):
        folder, named = Folder(path), NamedState(state)
        if not named.leaves:
            raise ShardingError(f"There is nothing to save in this {type(state).__name__}.")
        records = {name: leaves.describe(name, leaf) for name, leaf in named.leaves.items()}
        stored = {
            name: leaves.to_stored(name, x, records[name]) for name, x in named.leaves.items()
        }
        _check_all_agree(records, "the structure of the state")
        stored |= _host_copies(stored)
        _on_first_process(folder.prepare)
        if not folder.scratch.is_dir():
            raise ShardingError(
                f"Process {jax.process_index()} does not see the folder that process 0 has made "
                f"for {folder.path}. Give all processes one path, on a file system that they share."
            )
        exchange()
        tree = jax.tree.map(stored.get, named.skeleton)
        finish_writing = orbax_store.start_writing(folder.new, tree, exchange, PATIENCE_SECONDS)
    manifest = Manifest(named.skeleton, records)

    def finish() -> None:
        with _reporting("write", path):
            finish_writing()
            _on_first_process(lambda: folder.publish(manifest))

    pending = PendingSave(finish)
    if wait:
        pending.wait()
    return pending


def restore(path: str | os.PathLike[str], like: Any) -> Any:
    """Reads the checkpoint at `path` into `like`'s structure and placements.

    Every process calls it, and reads its own shards. Any mesh, strategy and number of processes
    may have saved it. `like` is not changed: NNX objects come back as new ones.

    Args:
        like: State as it was saved. A leaf may be real, a `ShapeDtypeStruct`, or only a sharding,
            as in `plan.shardings`. A top-level entry that is None is not read.
    """
    from autoshard.compat import orbax_store

    _finish_pending()
    with _reporting("read", path):
        found, manifest = Folder(path).open()
        named, records = NamedState(like), manifest.leaves
        _check_fit(found, records, named)
        targets = [leaves.Destination(name, x, records[name]) for name, x in named.leaves.items()]
        forms = {each.name: each.form_to_read() for each in targets if not each.record.is_empty}
        _check_all_agree(manifest.files, "which checkpoint to restore")
        tree = jax.tree.map(lambda name: None if records[name].is_empty else name, manifest.tree)
        try:
            stored = orbax_store.read(found, tree, forms)
        except Exception as error:  # Orbax raises bare Exceptions.
            if isinstance(error, MemoryError | jax.errors.JaxRuntimeError | PermissionError):
                raise
            raise damaged(found, f"Orbax says {error.__cause__ or error!s:.200}") from error
        exchange()
    return named.rebuild({each.name: each.finish(stored.get(each.name)) for each in targets})


@contextlib.contextmanager
def _reporting(action: str, path: object) -> Iterator[None]:
    """Raises the block's error on every process, and names the checkpoint in an OSError."""
    with sharing_errors():
        try:
            yield
        except OSError as error:
            raise ShardingError(f"Cannot {action} the checkpoint {path}: {error}") from error


def _on_first_process(action: Callable[[], None]) -> None:
    if jax.process_index() == 0:
        action()
    exchange()


def _checksum(data: np.ndarray | str) -> int:
    return zlib.crc32(data.encode() if isinstance(data, str) else data.tobytes())


def _check_all_agree(value: object, subject: str) -> None:
    checksums = exchange(_checksum(repr(value)))
    if others := [index for index, theirs in enumerate(checksums) if theirs != checksums[0]]:
        raise ShardingError(
            f"Processes 0 and {others[0]} disagree on {subject}. Every process must make the same "
            "call."
        )


def _host_copies(stored: dict[str, Any]) -> dict[str, Any]:
    """The leaves of which each process has its own. Process 0's is saved, so they must be equal."""
    if jax.process_count() == 1:
        return {}
    whole = [
        name
        for name, x in stored.items()
        if x is not None and getattr(x, "is_fully_addressable", True)
    ]
    # A pipeline stage's leaf is whole in just one process.
    everywhere = set(whole).intersection(*exchange(whole))
    copies = {
        name: x if isinstance(x, str) else np.asarray(x)
        for name, x in stored.items()
        if name in everywhere
    }
    first, *others = exchange({name: _checksum(x) for name, x in copies.items()})
    for name in copies:
        if any(theirs[name] != first[name] for theirs in others):
            raise ShardingError(
                f"{name} differs between the processes, but a checkpoint keeps one value for it. "
                "Make it the same everywhere, or save all the values in one global array."
            )
    return copies


def _check_fit(path: Path, records: dict[str, leaves.Record], like: NamedState) -> None:
    """Refuses a `like` whose leaves differ from those saved, except under a top-level None."""
    top = like.skeleton if isinstance(like.skeleton, dict) else dict(enumerate(like.skeleton or ()))
    skipped = tuple(f"{key}." for key, part in top.items() if part is None)
    differences = []
    for name, leaf in like.leaves.items():
        if name not in records:
            differences.append(f"{name} is missing from the checkpoint")
        elif not isinstance(leaf, Sharding):
            wanted = leaves.describe(name, leaf)
            if not leaves.fits(records[name], wanted):
                differences.append(f"{name} was saved as {records[name]}, but is {wanted} here")
    differences += [
        f"{name} is only in the checkpoint"
        for name in records
        if name not in like.leaves and not f"{name}.".startswith(skipped)
    ]
    if differences:
        lines = "".join(f"\n  {line}" for line in differences[:MAX_DIFFERENCES_SHOWN])
        if rest := differences[MAX_DIFFERENCES_SHOWN:]:
            lines += f"\n  and {len(rest)} more"
        raise ShardingError(
            f"The checkpoint {path} is of another model or optimizer: its leaves do not match "
            f"those to restore in path, shape or dtype.{lines}\nRestore into the structure that "
            "was saved."
        )
