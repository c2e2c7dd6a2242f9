"""Decides by bytes whether a split of features moves the weights, the activations, or nothing."""

from collections.abc import Collection, Iterable

from autoshard.ir.loops import runs
from autoshard.ir.placement import divides, group_size
from autoshard.passes.analysis.lineage import is_product
from autoshard.passes.compilation import Compilation
from autoshard.passes.forms.choice import ChosenForms
from autoshard.passes.forms.claims import Role
from autoshard.passes.forms.dimensions import Dimension
from autoshard.rules.rule import dim_of

Group = dict[Dimension, None]
"""Dimensions that one split of features passes through, like a fused kernel's and its heads."""


def irregular_groups(forms: ChosenForms, seeds: Iterable[Dimension]) -> list[Group]:
    """The seeds' groups in which something has a form, or a node works on blocks."""
    claims = forms.claims
    along = {claims.dimensions.of_values.get((node.inputs[0], dim)) for node, dim in claims.along}
    found: list[Group] = []
    seen: set[Dimension] = set()
    for seed in seeds:
        members = [] if seed in seen else [seed]
        seen.add(seed)
        for dimension in members:
            for other in claims.related.get(dimension, ()):
                if other not in seen and claims.has_role(other, Role.FEATURES):
                    seen.add(other)
                    members.append(other)
        if any(forms.of(each) or each in along for each in members):
            found.append(dict.fromkeys(members))
    return found


class Costs:
    """Weighs the state that a group's forms would move against the activations beside it."""

    def __init__(self, step: Compilation, forms: ChosenForms) -> None:
        self._forms, self._claims, self._lineage = forms, forms.claims, step.lineage
        self._data_devices = group_size(step.request.data_axes, step.sizes)
        self._state = {step.graph.inputs[index] for index in step.inputs.model}
        self._buffers = {step.graph.inputs[index] for index in step.inputs.buffers}
        self._runs = {op: count for op, count, _ in runs(step.graph)}

    def stored(self, group: Group) -> list[Dimension]:
        """Those of its dimensions that state has, and that have a form."""
        formed = filter(self._forms.of, group)
        return [each for each in formed if any(v in self._state for v, _ in each.values)]

    def _bytes(self, dimensions: Collection[Dimension]) -> tuple[float, float]:
        """Of the weights and caches with these dimensions, and of the products' activations."""
        state = activations = 0.0
        for dimension in dimensions:
            state += sum(value.nbytes for value, _ in dimension.values if value in self._buffers)
            for node, factor in dimension.factors:
                if not (node.op and is_product(node) and node in self._lineage.forward):
                    continue
                arrays = [v for v, dims in node.sides() if dim_of(dims, factor) is not None]
                if weights := [v for v in arrays if v not in self._lineage.from_data]:
                    own = sum(value.nbytes for value in weights)
                    state += own * self._runs[node.op]
                    rest = sum(value.nbytes for value in arrays) - own
                    activations += rest * self._runs[node.op] / self._data_devices
        return state, activations

    def moves_activations(self, group: Group) -> bool:
        """Whether the state should stay plain, and the products' results change form instead."""
        stored = self.stored(group)
        state, activations = self._bytes(stored)
        is_possible = all(divides(each.length, self._claims.blocks(each)) for each in stored)
        return is_possible and state > activations

    def pays(self, group: Group) -> bool:
        """Whether a device's share of the state is less than the activations, which go whole."""
        if not (stored := self.stored(group)) or self.moves_activations(group):
            return True
        state, activations = self._bytes(stored)
        return state / self._claims.blocks(stored[0]) <= activations
