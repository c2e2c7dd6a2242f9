"""Names each leaf of a call, and reads its role and its Flax metadata."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import linen, nnx
from flax.core import meta
from jax.sharding import PartitionSpec

from autoshard.capture.arguments import Arguments, Parameters
from autoshard.capture.nnx_objects import FlatObjects, is_nnx, modules_in
from autoshard.capture.outline import Outline
from autoshard.ir.leaves import Leaf, Role

Path = tuple[str, ...]


def _segments(keys: Sequence[Any]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _is_optax_state(node: Any) -> bool:
    return type(node).__module__.startswith("optax.")


def _box_spec(box: Any) -> PartitionSpec | None:
    if isinstance(box, linen.LogicallyPartitioned):
        rules = box.rules or linen.get_logical_axis_rules()
        return linen.logical_to_mesh_axes(box.names, rules) if rules else None
    return box.get_partition_spec() if isinstance(box, meta.Partitioned) else None


def _variable_spec(variable: nnx.Variable) -> PartitionSpec | None:
    given = variable.get_metadata("out_sharding", None)
    if isinstance(given, jax.NamedSharding):
        return given.spec
    if not given or not isinstance(given, tuple | list | PartitionSpec):
        return None
    rules = dict(linen.get_logical_axis_rules())
    rules.update(variable.get_metadata("sharding_rules", None) or ())
    return PartitionSpec(*(rules.get(name, name) for name in given))


def _describe_items(tree: Any, above: Leaf) -> Iterator[tuple[Leaf, Any]]:
    """The arrays and NNX objects of a pytree, in flattening order. Boxes add nothing to a path."""

    def stops(node: Any) -> bool:
        is_new_state = above.role is not Role.OPTIMIZER and _is_optax_state(node)
        return is_nnx(node) or isinstance(node, meta.AxisMetadata) or is_new_state

    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=stops):
        leaf = dataclasses.replace(above, path=above.path + _segments(keys))
        if isinstance(node, meta.AxisMetadata):
            inside = jax.tree.leaves(node, is_leaf=is_nnx)
            yield from ((dataclasses.replace(leaf, spec=_box_spec(node)), item) for item in inside)
        elif stops(node) and not is_nnx(node):
            yield from _describe_items(node, dataclasses.replace(leaf, role=Role.OPTIMIZER))
        else:
            yield leaf, node


def _describe_argument(tree: Any, root: Leaf) -> list[tuple[Leaf, Any]]:
    """Describes an argument's items. If it has Linen's `params`, the rest of it is state."""
    items = list(_describe_items(tree, root))
    if not any("params" in (leaf.argument, *leaf.path) for leaf, _ in items):
        return items
    return [(_with_linen_role(leaf), item) for leaf, item in items]


def _with_linen_role(leaf: Leaf) -> Leaf:
    if leaf.role is Role.OPTIMIZER:
        return leaf
    if "params" in leaf.path:
        depth = leaf.path.index("params") + 1
        return dataclasses.replace(leaf, role=Role.PARAMETER, model_depth=depth)
    role = Role.PARAMETER if leaf.argument == "params" else Role.STATE
    return dataclasses.replace(leaf, role=role)


def _describe_slots(
    flat: FlatObjects, roots: Sequence[Sequence[tuple[Leaf, Any]]]
) -> Iterator[Leaf]:
    """The arrays in NNX objects. `roots` describes the objects passed, then those returned."""
    modules = [[modules_in(node) for _, node in side] for side in roots]
    slots = zip(flat.paths, flat.slots, flat.values(), strict=True)
    for (side, index, *path), slot, value in slots:
        root, _ = roots[side][index]
        owners = tuple(
            (len(root.path) + end, type(module))
            for end in range(len(path))
            if (module := modules[side][index].get(tuple(path[:end]))) is not None
        )
        kind = type(slot)
        if root.role is Role.OPTIMIZER or issubclass(kind, nnx.OptState):
            role = Role.OPTIMIZER
        else:
            role = Role.PARAMETER if issubclass(kind, nnx.Param) else Role.STATE
        depth = owners[0][0] if owners else root.model_depth
        spec = _variable_spec(slot) if issubclass(kind, nnx.Variable) else None
        for keys, _ in jax.tree.leaves_with_path(value):
            full_path = (*root.path, *map(str, path), *_segments(keys))
            yield Leaf(root.argument, root.position, full_path, role, depth, spec, owners)


def describe_inputs(arguments: Arguments, parameters: Parameters) -> tuple[list[Leaf], list[Leaf]]:
    """A description of each of `arguments.leaves`, and of each of `arguments.objects`."""
    args, kwargs = arguments.dynamic
    items = []
    for position, tree in enumerate(args):
        name, path = parameters.locate(position)
        items += _describe_argument(tree, Leaf(name, position, path, Role.PLAIN, len(path)))
    for name in sorted(kwargs):
        items += _describe_argument(kwargs[name], Leaf(name, None, (), Role.PLAIN))
    plain, objects = arguments.outline.sort(items)
    slots = _describe_slots(arguments.flat_objects, [objects])
    return [*(leaf for leaf, _ in plain), *slots], [leaf for leaf, _ in objects]


def describe_outputs(
    result: Any, outline: Outline, flat: FlatObjects, passed: Sequence[tuple[Leaf, Any]]
) -> list[Leaf]:
    """The result's plain arrays, then those of `flat`. What is new has no argument name."""
    plain, returned = outline.sort(list(_describe_items(result, Leaf("", None, (), Role.PLAIN))))
    return [*(leaf for leaf, _ in plain), *_describe_slots(flat, [passed, returned])]


def with_linen_owners(leaf: Leaf, classes: Mapping[str, type]) -> Leaf:
    """The leaf with the classes of the Linen modules that hold it, as the trace found them."""
    if leaf.owners or not classes:
        return leaf
    ends = range(leaf.model_depth, len(leaf.path))
    found = ((end, classes.get(".".join(leaf.path[leaf.model_depth : end]))) for end in ends)
    return dataclasses.replace(leaf, owners=tuple((end, cls) for end, cls in found if cls))
