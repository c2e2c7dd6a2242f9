"""Traces a whole step: forward pass, backward pass and update."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from flax.nnx import graphlib
from jax.sharding import Mesh

from autoshard.capture import compat, cudnn
from autoshard.capture.abstract_arrays import mark_as_data
from autoshard.capture.arguments import (
    Arguments,
    ArrayType,
    Parameters,
    Template,
    combine,
    separate,
)
from autoshard.capture.carried import find_carried
from autoshard.capture.jaxprs import GraphBuilder
from autoshard.capture.naming import describe_inputs, describe_outputs, with_linen_owners
from autoshard.capture.nnx_objects import FlatObjects, rebuild
from autoshard.capture.scopes import SiblingsMayNeedToMatch, module_scopes, remove_tags
from autoshard.errors import ShardingError
from autoshard.ir.graph import Graph, Value
from autoshard.ir.leaves import Leaf, Role
from autoshard.ir.origin import Definition, is_users_file
from autoshard.mesh import with_auto_axes
from autoshard.strategies import UserPlacement

LARGE_CONSTANT_BYTES = 16 * 1024


@dataclass(frozen=True)
class Result:
    """How flat outputs become the step's result and its changes to NNX arguments.

    Attributes:
        contents: The structure of `(plain leaves, values of the NNX slots)`.
        graphdef: Of the NNX objects passed and returned, as the step left them.
        keeps_structure: Whether the step returned no NNX object and only set Variables.
    """

    outline: Any
    is_object: tuple[bool, ...]
    contents: Any
    graphdef: Any
    keeps_structure: bool
    leaves: list[Leaf]

    def deliver(self, outputs: Sequence[Any], arguments: Arguments, is_tracing: bool) -> Any:
        plain, values = self.contents.unflatten(outputs)
        flat = arguments.flat_objects
        slots = list(zip(flat.slots, flat.is_variable, values, strict=False))
        in_place = self.keeps_structure and all(
            is_variable or old is new for old, is_variable, new in slots
        )
        if is_tracing or not in_place:
            returned = rebuild(self.graphdef, values, arguments.objects)
            return combine(self.outline, self.is_object, plain, returned)
        for slot, is_variable, value in slots:
            if is_variable:
                object.__setattr__(
                    slot, "_raw_value", value
                )  # The setter's checks cost more than the call.
        return self.outline.unflatten(plain)


@dataclass(frozen=True)
class Captured:
    """A traced step.

    Attributes:
        graph: Takes the call's leaves and then `constants`.
        losses: Further results of its operations, for a pipeline to find the whole forward pass.
        leaves: Describes each of the graph's inputs.
        carried: For each output that the next call takes back, its input.
        weak_outputs: Which outputs have weak dtypes.
    """

    graph: Graph
    losses: tuple[Value, ...]
    leaves: list[Leaf]
    constants: list[Any]
    carried: dict[int, int]
    weak_outputs: list[bool]
    result: Result
    jaxpr: Any
    definition: Definition

    def returns_input(self, position: int, index: int) -> bool:
        """Whether an output is an input as it came, with no custom derivative in between."""
        jaxpr, _ = compat.opened(self.jaxpr)
        return index < len(jaxpr.invars) and jaxpr.outvars[position] is jaxpr.invars[index]

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        """Runs the step as it was traced, on values for the graph's inputs."""
        count = len(inputs) - len(self.constants)
        replaced = dict(zip(map(id, self.constants), inputs[count:], strict=True))
        jaxpr, constants = compat.opened(self.jaxpr)
        return jax.core.eval_jaxpr(
            jaxpr, [replaced.get(id(c), c) for c in constants], *inputs[:count]
        )


def _definition(function: Callable[..., Any]) -> Definition:
    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner, "__code__", None)
    return Definition(line=f"{code.co_filename}:{code.co_firstlineno}") if code else Definition()


def _explained(error: Exception, mesh: Mesh) -> Exception:
    """JAX's errors about axis names, restated with the line and the remedy."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users_file(f.filename)]
    where = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    cause = str(error).partition("\n")[0]
    if "unbound axis name" in cause:
        return ShardingError(
            f"{where}this collective (pmean, psum, axis_index or the like) is over an axis that "
            "nothing binds. A parallel step is written for one device and sees the whole batch: "
            "remove the collective, and any axis_name given to a layer."
        )
    if "not found in mesh" in cause:
        return ShardingError(
            f"{where}an annotation names an axis that the mesh {dict(mesh.shape)} lacks. Use one "
            f"of its axes, add the axis to it, or map the name with logical axis rules. ({cause})"
        )
    if "should match the mesh passed to shard_map" in cause:
        return ShardingError(
            f"{where}this shard_map is over a mesh of its own. Give it the step's mesh, "
            f"{dict(mesh.shape)}, or no mesh."
        )
    return error


def _jaxpr_on(mesh: Mesh, function: Callable[..., Any], types: Sequence[ArrayType]) -> Any:
    """Traces under the caller's mesh, else under ours: with Auto axes, unless that fails."""
    ambient = jax.sharding.get_abstract_mesh()
    if ambient.manual_axes:
        raise ShardingError(
            "A parallel step cannot run inside shard_map or pmap, since it splits the work "
            "itself. Call it outside, or call the plain function here."
        )
    inputs = [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in types]

    def trace(under: Mesh) -> Any:
        with (
            jax.sharding.use_abstract_mesh(under.abstract_mesh)
            if ambient.empty
            else contextlib.nullcontext(),
            cudnn.assumed_for(mesh),
        ):
            return jax.make_jaxpr(function)(*inputs)

    try:
        try:
            return trace(with_auto_axes(mesh))
        except ValueError as error:
            if not (ambient.empty and mesh.explicit_axes and "Auto" in str(error)):
                raise
            return trace(mesh)
    except (NameError, ValueError) as error:
        if (explained := _explained(error, mesh)) is error:
            raise
        raise explained from None


def capture(
    function: Callable[..., Any],
    arguments: Arguments,
    parameters: Parameters,
    mesh: Mesh,
    *,
    module_outputs: tuple[tuple[str, UserPlacement], ...] = (),
    lift_bytes: int = LARGE_CONSTANT_BYTES,
    keeps_losses: bool = False,
) -> Captured:
    """Traces `function` on stand-ins for `arguments`, which it leaves untouched."""
    leaves, object_leaves = describe_inputs(arguments, parameters)
    template, statics = Template.of(arguments), dict(arguments.statics)
    results: list[Result] = []
    linen_classes: dict[str, type] = {}

    def trace_flat(*tracers: Any) -> list[Any]:
        created = graphlib.IndexMap()
        dynamic, kwargs, objects = template.fill(tracers, index_ref=created)
        args = [statics.get(position, arg) for position, arg in enumerate(dynamic)]
        kwargs |= {name: value for name, value in statics.items() if isinstance(name, str)}
        passed = list(zip(object_leaves, objects, strict=True))
        roots = {leaf.name: root for leaf, root in passed}
        with module_scopes(roots, module_outputs, siblings_match) as called:
            result = function(*args, **kwargs)
        linen_classes.update(called)
        outline, is_object, plain, returned = separate(result)
        remove_tags((objects, tuple(returned)))
        mark_as_data((objects, tuple(returned)))
        after = FlatObjects.of(
            objects, returned, ref_outer_index=graphlib.RefMap.from_indexmap(created)
        )
        outputs, contents = jax.tree.flatten((plain, after.values()))
        final = after.structure.graphdef
        keeps_structure = final == template.graphdef.with_same_outer_index()
        described = describe_outputs(result, after, passed)
        results.append(Result(outline, is_object, contents, final, keeps_structure, described))
        return outputs

    for siblings_match in (False, True):  # noqa: B007 (trace_flat reads it)
        with contextlib.suppress(SiblingsMayNeedToMatch):
            jaxpr = _jaxpr_on(mesh, trace_flat, arguments.types)
            break
    definition, result = _definition(function), results[-1]
    if any(aval.memory_space != jax.memory.Space.Device for aval in jaxpr.out_avals):
        raise ShardingError(
            f"{definition.source}: the step returns an array in host memory, and autoshard keeps "
            "state on the devices. Offload only values that the step brings back itself."
        )
    leaves = [with_linen_owners(leaf, linen_classes) for leaf in leaves]
    builder = GraphBuilder(dict(mesh.shape), lift_bytes)
    built, count = builder.build(jaxpr, definition, keeps_losses), len(result.leaves)
    graph, losses = Graph(built.inputs, built.ops, built.outputs[:count]), built.outputs[count:]
    constants = [array for array, _ in builder.lifted.values()]
    leaves += [Leaf("<closure>", None, (str(i),), Role.CLOSURE) for i in range(len(constants))]
    carried = find_carried(graph, leaves, result.leaves)
    weak = [aval.weak_type for aval in jaxpr.out_avals]
    return Captured(graph, losses, leaves, constants, carried, weak, result, jaxpr, definition)
