"""The calls to Orbax, which writes and reads a checkpoint's leaves."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

# A reader fetches whole chunks, so this bounds what it reads beyond its own shard.
CHUNK_BYTES = 32 * 2**20


class _Shards:
    """A jax.Array that Orbax doesn't take for one.

    Orbax refuses an array that lies within one process of several, in case each process has a
    different one. A pipeline stage's leaf is such an array, and the others hold none of it.
    """

    def __init__(self, array: jax.Array) -> None:
        self._array = array

    def __getattr__(self, name: str) -> Any:
        return getattr(self._array, name)


class _ShardsHandler(ocp.type_handlers.ArrayHandler):
    def typestr(self) -> str:
        """With no target, Orbax then reads NumPy arrays and doesn't look for the old devices."""
        return "np.ndarray"


def start_writing(
    path: Path, tree: Any, barrier: Callable[[], object], timeout_seconds: int
) -> Callable[[], None]:
    """Copies this process's shards of `tree` to the host. Returns a wait for all processes' writes.

    Args:
        barrier: Waits for all processes. Orbax's own would not end when another's write fails.
    """
    handlers = ocp.type_handlers
    sharded = _ShardsHandler(use_replica_parallel=False, enable_write_sharding_file=False)
    registry = handlers.create_type_handler_registry(
        (_Shards, sharded),
        (jax.Array, sharded),
        (np.ndarray, handlers.NumpyHandler()),
        (str, handlers.StringHandler()),
    )
    checkpointer = ocp.AsyncCheckpointer(
        ocp.PyTreeCheckpointHandler(type_handler_registry=registry),
        async_options=ocp.AsyncOptions(
            timeout_secs=timeout_seconds,
            barrier_sync_fn=lambda key, timeout_ms: barrier(),
            create_directories_asynchronously=False,
        ),
    )
    item = jax.tree.map(lambda x: _Shards(x) if isinstance(x, jax.Array) else x, tree)
    options = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES), item)
    checkpointer.save(path, args=ocp.args.PyTreeSave(item, options))
    return checkpointer.close


def read(path: Path, tree: Any, forms: Mapping[str, jax.ShapeDtypeStruct | None]) -> dict[str, Any]:
    """Reads the leaves that `forms` names: this process's shards, or all where the form is None.

    Args:
        tree: The saved tree, with the leaves' names in their place.
    """

    def options(name: str) -> ocp.RestoreArgs:
        if (form := forms.get(name)) is None:
            return ocp.RestoreArgs()
        return ocp.ArrayRestoreArgs(
            sharding=form.sharding, global_shape=form.shape, dtype=form.dtype
        )

    item = jax.tree.map(lambda name: 0 if name in forms else ocp.PLACEHOLDER, tree)
    request = ocp.args.PyTreeRestore(item, jax.tree.map(options, tree))
    restored = ocp.PyTreeCheckpointHandler().restore(epath.Path(path), args=request)
    by_name: dict[str, Any] = {}
    jax.tree.map(by_name.__setitem__, tree, restored)
    return by_name
