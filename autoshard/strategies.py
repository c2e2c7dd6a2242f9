"""What a user says about a step: frozen descriptions that compose in any order."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from jax.sharding import PartitionSpec

from autoshard.errors import ShardingError

Axis = str | Sequence[str]
Patterns = str | Sequence[str]


@dataclass(frozen=True)
class Shard:
    """Splits dimension `dim` over a mesh axis. Negative dimensions count from the end."""

    dim: int

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int) or isinstance(self.dim, bool):
            raise ShardingError(
                f"Shard takes a dimension's number, as in Shard(0), not {self.dim!r}."
            )


@dataclass(frozen=True)
class Replicate:
    """Keeps a whole copy on each device along a mesh axis."""


UserPlacement = PartitionSpec | Mapping[str, Shard | Replicate]


def check_placement(placement: object, where: str) -> None:
    """Refuses anything but a `PartitionSpec` or `{axis: Shard(dim) or Replicate()}`."""
    if isinstance(placement, PartitionSpec):
        return
    if isinstance(placement, Mapping) and all(
        isinstance(axis, str) and isinstance(role, Shard | Replicate)
        for axis, role in placement.items()
    ):
        return
    raise ShardingError(
        f"{where} was given {placement!r}, which is not a placement. Use a PartitionSpec, as in "
        "P(None, 'tp'), or a dict, as in {'tp': Shard(1)} or {'tp': Replicate()}."
    )


def as_names(given: object, what: str) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    if isinstance(given, str):
        return (given,)
    if isinstance(given, Sequence) and all(isinstance(name, str) for name in given):
        return tuple(given)
    raise ShardingError(f"{what} must be a string or a list of strings, not {given!r}.")


class Strategy:
    """The base of everything that `parallelize` takes after the mesh."""


@dataclass(frozen=True)
class AxisStrategy(Strategy):
    """A strategy that gives a role to a mesh axis, or to several, major first."""

    axis: Axis

    def __post_init__(self) -> None:
        name = type(self).__name__
        axes = as_names(self.axis, f"{name}'s axis")
        if not axes or len(set(axes)) < len(axes):
            raise ShardingError(f"{name} needs one or more distinct mesh axes, not {self.axis!r}.")
        if not isinstance(self.axis, str):
            object.__setattr__(self, "axis", axes)

    @property
    def axes(self) -> tuple[str, ...]:
        return as_names(self.axis, "axis")


@dataclass(frozen=True)
class DataParallel(AxisStrategy):
    """Splits the leading dimension of the batch over `axis`."""


@dataclass(frozen=True)
class TensorParallel(AxisStrategy):
    """Splits the named modules' weights over `axis`; propagation places the rest.

    Attributes:
        column: Paths of modules or weights to split by output features.
        row: Paths to split by input features.
        vocab: Paths of embedding tables and output heads to split by vocabulary.
    """

    _: KW_ONLY
    column: Patterns = ()
    row: Patterns = ()
    vocab: Patterns = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for style in ("column", "row", "vocab"):
            patterns = as_names(getattr(self, style), f"TensorParallel's {style}")
            object.__setattr__(self, style, patterns)
        if not (self.column or self.row or self.vocab):
            raise ShardingError(
                f"TensorParallel({self.axis!r}) names nothing to split. Give it paths, as in "
                "column=['blocks.*.mlp.up'], row=['blocks.*.mlp.down']."
            )


@dataclass(frozen=True)
class Place(Strategy):
    """Places parameters by path, and with `outputs` the results of modules.

    A `PartitionSpec` replicates over the axes that it omits. A dict leaves them to propagation.
    """

    placements: Mapping[str, UserPlacement] = field(default_factory=dict)
    _: KW_ONLY
    outputs: Mapping[str, UserPlacement] | None = None

    def __post_init__(self) -> None:
        for name in ("placements", "outputs"):
            table = getattr(self, name)
            if table is None and name == "outputs":
                continue
            if not isinstance(table, Mapping) or not all(isinstance(path, str) for path in table):
                raise ShardingError(
                    f"Place's {name} must map paths to placements, as in "
                    f"{{'mlp.up.kernel': P(None, 'tp')}}, not {table!r}."
                )
            for path, placement in table.items():
                check_placement(placement, f"Place({path!r})")
            object.__setattr__(self, name, dict(table))

    def __hash__(self) -> int:
        return hash((frozenset(self.placements), frozenset(self.outputs or ())))
