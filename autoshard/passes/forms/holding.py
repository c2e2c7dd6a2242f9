"""The form in which each node makes its results and needs its operands."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from autoshard.ir.flops import ATTENTION
from autoshard.ir.forms import Form, Forms, padded_form
from autoshard.ir.graph import Op, Use, Value
from autoshard.ir.operations import Intrinsic
from autoshard.ir.placement import Axes, divides
from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.flow import Node, NodeKind
from autoshard.passes.compilation import Compilation
from autoshard.passes.forms.blockwise import blocked_sides
from autoshard.passes.forms.choice import ChosenForms
from autoshard.passes.forms.claims import Role
from autoshard.passes.forms.dimensions import JOINS, Dimension, Side
from autoshard.passes.forms.masks import Mask, Sharing, masks_for
from autoshard.passes.forms.positions import INDEXING, looked_up_factors
from autoshard.passes.forms.storage import state_nodes
from autoshard.rules.ragged import routed_factors

_RESIZABLE = frozenset(
    {"reshape", "broadcast_in_dim", "slice", "dynamic_slice", "empty", "iota", "random_bits"}
    | {"conv_general_dilated", "local_map", "argmax", "argmin", *INDEXING}
)
"""Of the operations that compute on shards in a way of their own, those that take other forms."""


def _takes_form(node: Node, factor: int, form: Form) -> bool:
    """Whether the node gives the right result with this factor held so."""
    rule = node.rule
    if rule.local is not None and node.name not in _RESIZABLE:
        return False
    if node.op and node.name == Intrinsic.ROUTED_DOT:
        return factor != routed_factors(node.op, rule)[1]  # The rows name their groups by position.
    is_summed = factor in rule.reductions
    if rule.is_opaque and is_summed and node.name not in ATTENTION:
        return form.size == form.length  # Nothing is known that it would sum as nothing.
    if node.name in ("argmax", "argmin") and is_summed:
        return form.is_in_order
    if node.name in INDEXING:
        return form.is_in_order or factor not in looked_up_factors(node)
    return True


class Holding:
    """Turns the forms of dimensions into forms at each node.

    Args:
        given_in_form: The inputs that arrive padded. Others, and all results, are plain.
        is_twin: Whether weights arrive in their forms too, as if the model had been written so.

    Attributes:
        needed: The forms in which each use takes its value.
        masks: What a use must then put into the padding.
        along: For an operation that works on blocks, the dimensions along which it does.
    """

    def __init__(
        self,
        step: Compilation,
        forms: ChosenForms,
        given_in_form: Collection[tuple[Value, int]],
        is_twin: bool = False,
    ) -> None:
        self.forms, self._claims, self.dimensions = forms, forms.claims, forms.claims.dimensions
        self._given, self._is_twin = given_in_form, is_twin
        self._state, self._results = state_nodes(step, not is_twin), {*step.flow.outputs.values()}
        self._batch = {step.graph.inputs[index] for index in step.inputs.batch}
        self.along: dict[Op, list[int]] = {}
        for node, dim in self._claims.along:
            if node.op is not None and self._works_along(node, dim):
                self.along.setdefault(node.op, []).append(dim)
        self.nodes = {n.op: n for n in step.flow.nodes if n.op and n.kind is NodeKind.OP}
        self.needed: dict[Use, Forms] = {}
        self.masks: dict[Use, list[Mask]] = defaultdict(list)
        self._made: dict[Value, Forms] = {}
        for node in step.flow.nodes:
            held = self.at(node)
            self.needed.update(zip(node.uses, held, strict=False))
            self._made.update(zip(node.outputs, held[len(node.inputs) :], strict=True))
            for operand, mask in masks_for(node, self.factor_forms(node), held, self.sharing(node)):
                self.masks[node.uses[operand]].append(mask)

    def made_in(self, value: Value) -> Forms:
        return self._made.get(value, ())

    def has_forms(self, node: Node) -> bool:
        held = (*(self.needed[use] for use in node.uses), *map(self.made_in, node.outputs))
        return any(map(any, held)) or self.is_reordered(node)

    def zeroed_dims(self, value: Value) -> list[int]:
        """Those whose padding some use needs zero, in the form in which the value is made."""
        found, made = set(), self.made_in(value)
        for node, index in self.dimensions.flow.consumers.get(value, ()) if any(made) else ():
            use = node.uses[index]
            for mask in self.masks.get(use, ()):
                form = made[mask.dim]
                if mask == Mask(mask.dim, "sum") and form == self.needed[use][mask.dim]:
                    found.add(mask.dim)
        return sorted(found)

    def dimension(self, value: Value, dim: int) -> Dimension | None:
        return self.dimensions.of_values.get((value, dim))

    def blocks(self, value: Value, dim: int) -> int:
        dimension = self.dimension(value, dim)
        return 1 if dimension is None else self._claims.blocks(dimension)

    def has_role(self, value: Value, dim: int, role: Role) -> bool:
        return self._claims.has_role(self.dimension(value, dim), role)

    def has_rows(self, value: Value, dim: int) -> bool:
        """Whether it follows from the batch, and has its rows there."""
        return value in self.dimensions.lineage.from_data and self.has_role(value, dim, Role.ROWS)

    def feature_axes(self, value: Value, dim: int) -> Axes:
        dimension = self.dimension(value, dim)
        claims = self._claims.on.get(dimension, []) if dimension else []
        return next((claim.axes for claim in claims if claim.role is Role.FEATURES), ())

    def _form_at(self, node: Node, dimension: Dimension | None) -> Form | None:
        if dimension is None or node in self._results:
            return None
        if node in self._state and not self._claims.has_role(dimension, Role.ROWS):
            return None
        return self.forms.of(dimension)

    def sides_along(self, node: Node, dim: int) -> list[Side]:
        """The dimensions that a node takes or gives in blocks, though its rule keeps them whole."""
        if node.name not in JOINS:
            blocks, from_data = self.blocks(node.inputs[0], dim), self.dimensions.lineage.from_data
            return blocked_sides(Side(node, 0, dim), blocks, from_data)
        arrays = enumerate((*node.inputs, *node.outputs))
        return [Side(node, array, dim) for array, value in arrays if value.shape]

    def _works_along(self, node: Node, dim: int) -> bool:
        sides = self.sides_along(node, dim)
        dimensions = [each for s in sides if (each := self.dimension(s.value, s.dim))]
        forms = [form for each in dimensions if (form := self.forms.of(each))]
        claims = [claim for each in dimensions for claim in self._claims.on.get(each, ())]
        if node in self._state and all(claim.role is not Role.ROWS for claim in claims):
            return False
        if any(TIME in claim.axes for claim in claims) and not (forms and node.name in JOINS):
            return False  # Micro-batches have no neighbours to exchange with.
        if node.name in JOINS:
            source = node.inputs[0]
            return bool(forms) or divides(source.shape[dim], self.blocks(source, dim))
        is_held = all(
            (self._form_at(node, self.dimension(s.value, s.dim)) is not None)
            or divides(s.value.shape[s.dim], self.blocks(s.value, s.dim))
            for s in sides
        )
        is_first = node.op not in self.along
        return bool(sides) and is_held and is_first and all(form.is_in_order for form in forms)

    def factor_forms(self, node: Node) -> list[Form | None]:
        forms: list[Form | None] = []
        for factor in range(len(node.rule.sizes)):
            form = self._form_at(node, self.dimensions.of_factors.get((node, factor)))
            forms.append(form if form and _takes_form(node, factor, form) else None)
        return forms

    def sharing(self, node: Node) -> Sharing | None:
        if not self.forms.major_of:
            return None
        factors = [self.dimensions.of_factors.get((node, f)) for f in range(len(node.rule.sizes))]
        for shared, dimension in enumerate(factors):
            if dimension and (major := self.forms.major_of.get(dimension)) and major in factors:
                return Sharing(factors.index(major), shared)
        return None

    def _of_input(self, node: Node) -> list[Forms]:
        (value,) = node.outputs
        forms: list[Form | None] = []
        for dim, length in enumerate(value.shape):
            form = self._form_at(node, self.dimension(value, dim))
            if (value, dim) in self._given:
                form = padded_form(length, self.blocks(value, dim))
            elif not self._is_twin or value in self._batch:
                form = None
            forms.append(form)
        replaced = tuple(forms) if self._is_twin else (None,) * len(forms)
        return [*(replaced for _ in node.inputs), tuple(forms)]

    def is_reordered(self, node: Node) -> bool:
        """Whether a reshape has a split factor that is not the major one of its dimension."""
        return node.name == "reshape" and any(map(self.forms.leading, _merged_sides(node)))

    def at(self, node: Node) -> list[Forms]:
        """The forms of a node's operands, and then of its results."""
        if node.kind is NodeKind.INPUT:
            return self._of_input(node)
        factors, found = self.factor_forms(node), []
        is_reordered = self.is_reordered(node)
        for array, (value, dims) in enumerate(node.sides()):
            forms: list[Form | None] = [None] * len(dims)
            for dim, own in enumerate(dims if is_reordered or any(factors) else ()):
                if len(own) == 1 and node.rule.sizes[own[0]] == value.shape[dim]:
                    forms[dim] = factors[own[0]]
                elif own:
                    side = Side(node, array, dim)
                    forms[dim] = self.forms.merged(side, [factors[f] for f in own])
            found.append(forms)
        for dim in self.along.get(node.op, ()) if node.op else ():
            for side in self.sides_along(node, dim):
                form = self._form_at(node, self.dimension(side.value, side.dim))
                found[side.array][side.dim] = form
        return [tuple(forms) for forms in found]


def _merged_sides(node: Node) -> Iterable[Side]:
    arrays: Sequence[Sequence[tuple[int, ...]]] = (*node.rule.operands, *node.rule.results)
    for array, dims in enumerate(arrays):
        yield from (Side(node, array, dim) for dim, own in enumerate(dims) if len(own) > 1)
