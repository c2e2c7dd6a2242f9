"""What a checkpoint records of one leaf, how it stores it, and how it gives it back."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from autoshard.capture import compat
from autoshard.errors import ShardingError

PYTHON_DTYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


@dataclass(frozen=True)
class Record:
    """A leaf's entry in the manifest.

    Attributes:
        kind: "array", "key", "number" (Python's), "str", "bytes", or "long" (past 64 bits).
        dtype: Of the stored array. For a key, the name of its generator.
        shape: For a key, without the dimension of its bits.
        weak: Whether the dtype is weak, which JAX keys its compiled programs on.
    """

    kind: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    weak: bool = False

    def __str__(self) -> str:
        if self.kind in ("array", "key"):
            return f"{self.dtype}{' key' * (self.kind == 'key')}{list(self.shape)}"
        return "a string" if self.kind == "str" else "bytes" if self.kind == "bytes" else "a number"

    @property
    def is_empty(self) -> bool:
        """Orbax refuses empty arrays, so only the manifest has them."""
        return 0 in self.shape


def describe(name: str, leaf: Any) -> Record:
    if isinstance(leaf, jax.core.Tracer):
        raise ShardingError(f"{name} is being traced. Save and restore outside jit and grad.")
    if isinstance(leaf, str):
        return Record("str")
    if isinstance(leaf, bytes):
        return Record("bytes", "uint8", (len(leaf),))
    if type(leaf) in PYTHON_DTYPES:
        if type(leaf) is int and not -(2**63) <= leaf < 2**63:
            return Record("long")
        return Record("number", PYTHON_DTYPES[type(leaf)], weak=type(leaf) is not bool)
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return Record("key", _generator(leaf), leaf.shape)
        if jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool:
            return Record("array", leaf.dtype.name, leaf.shape, getattr(leaf, "weak_type", False))
    of_dtype = f" of {leaf.dtype}" if hasattr(leaf, "dtype") else ""
    raise ShardingError(
        f"{name} is a {type(leaf).__name__}{of_dtype}, but a checkpoint holds arrays of numbers, "
        "keys, Python numbers, strings and bytes. Convert it, or leave it out."
    )


def _generator(key: Any) -> str:
    names = []
    jax.eval_shape(lambda key: names.append(str(jax.random.key_impl(key))), _bare(key))
    return names[0]


def _bare(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def to_stored(name: str, leaf: Any, record: Record) -> Any:
    """An array, a string, or None for what is empty."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise ShardingError(f"{name} is only a shape, with no data. Save the real state.")
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ShardingError(
            f"{name} was donated to a step, and its data is gone. Save the state that the step "
            "returned."
        )
    if record.is_empty:
        return None
    if record.kind in ("str", "long"):
        return str(leaf)
    if record.kind == "bytes":
        return np.frombuffer(leaf, np.uint8)
    if record.kind == "key":
        return jax.random.key_data(leaf)
    return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)


def fits(record: Record, wanted: Record) -> bool:
    """Whether a saved leaf can be restored as another. A number and a scalar array can swap."""
    kinds = {record.kind, wanted.kind}
    if kinds <= {"number", "long"} or kinds == {"bytes"}:
        return True
    if kinds == {"number", "array"}:
        # A fraction must not be cut off, and a Python number can hold any scalar.
        keeps_value = wanted.kind == "number" or _holds(wanted.dtype, record.dtype)
        return record.shape == wanted.shape and keeps_value
    if kinds == {"array"}:
        given, asked = (jax.dtypes.canonicalize_dtype(r.dtype) for r in (record, wanted))
        return record.shape == wanted.shape and given == asked
    return (record.kind, record.dtype, record.shape) == (wanted.kind, wanted.dtype, wanted.shape)


def _holds(dtype: str, python_dtype: str) -> bool:
    return jnp.result_type(dtype, np.zeros((), python_dtype).item()) == jnp.result_type(dtype)


def placement_of(name: str, like: Any, record: Record) -> Sharding | None:
    """Where a leaf is read to. None means the host: it is wanted there, or on no device yet."""
    sharding = like if isinstance(like, Sharding) else getattr(like, "sharding", None)
    if isinstance(like, jax.Array) and not like.committed and len(like.devices()) == 1:
        return None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        mesh = jax.sharding.get_mesh()
        if mesh.empty or mesh.shape != sharding.mesh.shape:
            return None
        sharding = NamedSharding(mesh, sharding.spec)
    if sharding is None:
        return None
    if record.kind not in ("array", "key", "number"):
        raise ShardingError(f"{name} was saved as {record}, which cannot go on a device.")
    try:
        sharding.shard_shape(record.shape)
    except (ValueError, IndexError, AssertionError) as error:
        raise ShardingError(
            f"{name} was saved as {record}, which does not split as {sharding}. Give it another "
            "placement, or restore it into the model that was saved."
        ) from error
    return sharding


def needs_cast(like: Any, record: Record) -> bool:
    """Whether a leaf is wanted in another dtype than it was saved in, as JAX's 32-bit mode asks."""
    if record.kind not in ("array", "number") or type(like) in PYTHON_DTYPES:
        return False
    return _wanted_dtype(like, record) != record.dtype


def _wanted_dtype(like: Any, record: Record) -> np.dtype:
    if isinstance(like, np.ndarray | np.generic):
        return like.dtype
    return jax.dtypes.canonicalize_dtype(getattr(like, "dtype", record.dtype))


def _cast(name: str, stored: Any, like: Any, record: Record) -> np.ndarray:
    """Refuses to change a value. A Python float is rounded, as JAX rounds it in any use."""
    saved, dtype = np.asarray(stored), _wanted_dtype(like, record)
    with np.errstate(all="ignore"):
        cast = saved.astype(dtype)
        back = cast.astype(saved.dtype)
    same = ((back == saved) & ((cast < 0) == (saved < 0))) | (np.isnan(back) & np.isnan(saved))
    if record.kind == "number" and jnp.issubdtype(saved.dtype, jnp.inexact):
        same |= np.isfinite(back) & (back != 0)
    if not same.all():
        raise ShardingError(
            f"{name} was saved as {record.dtype} and holds {saved[~same].flat[0]}, which would "
            f"become {cast[~same].flat[0]} as {dtype}. Restore it into a NumPy array of "
            f"{record.dtype} or a Python number, or turn on jax_enable_x64."
        )
    return cast


def stored_form(like: Any, record: Record, sharding: Sharding) -> jax.ShapeDtypeStruct:
    """The array to read: a key's bits, or the leaf itself."""
    if record.kind != "key":
        return jax.ShapeDtypeStruct(record.shape, _wanted_dtype(like, record), sharding=sharding)
    if isinstance(sharding, NamedSharding):
        padding = [None] * (len(record.shape) + 1 - len(sharding.spec))
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec, *padding))
    return jax.ShapeDtypeStruct(_bits_shape(record), np.uint32, sharding=sharding)


def _bits_shape(record: Record) -> tuple[int, ...]:
    one = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=record.dtype)))
    return (*record.shape, *one.shape)


def from_stored(
    name: str, stored: Any, like: Any, record: Record, sharding: Sharding | None
) -> Any:
    """The leaf, of `like`'s own type."""
    if record.is_empty:
        stored = _empty(like, record, sharding)
    elif needs_cast(like, record):
        stored = _cast(name, stored, like, record)
        if sharding is not None:
            stored = jax.make_array_from_callback(record.shape, sharding, stored.__getitem__)
    if record.kind in ("str", "long"):
        return stored if record.kind == "str" else int(stored)
    if record.kind == "bytes":
        return stored.tobytes()
    if type(like) in PYTHON_DTYPES:
        return np.asarray(stored).item()
    if isinstance(like, np.ndarray | np.generic):
        array = np.asarray(stored, like.dtype)
        return array if isinstance(like, np.ndarray) else array[()]
    if sharding is None:
        stored = jax.device_put(np.asarray(stored, None if record.kind == "key" else like.dtype))
    if record.kind == "key":
        return jax.random.wrap_key_data(stored, impl=record.dtype)
    if getattr(like, "weak_type", record.weak):
        return compat.as_weak(stored)
    return stored


def _empty(like: Any, record: Record, sharding: Sharding | None) -> Any:
    if sharding is None:
        is_key = record.kind == "key"
        return np.zeros(_bits_shape(record), np.uint32) if is_key else _zeros(record)
    form = stored_form(like, record, sharding)
    zeros = np.zeros(form.shape, form.dtype)
    return jax.make_array_from_callback(form.shape, form.sharding, zeros.__getitem__, form.dtype)


def _zeros(record: Record) -> np.ndarray:
    return np.zeros(record.shape, record.dtype)
