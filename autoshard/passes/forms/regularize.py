"""Rewrites a step so that every split that its strategies want is one into equal blocks."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from autoshard.errors import ShardingError
from autoshard.ir.placement import Axes, divides, group_size, padded
from autoshard.passes.analysis.inputs import Inputs
from autoshard.passes.compilation import Compilation
from autoshard.passes.forms import seeds
from autoshard.passes.forms.choice import ChosenForms
from autoshard.passes.forms.claims import Claim, Claims, Role
from autoshard.passes.forms.dimensions import Dimension, Dimensions
from autoshard.passes.forms.features import Costs, Group, irregular_groups
from autoshard.passes.forms.holding import Holding
from autoshard.passes.forms.rewrite import in_forms
from autoshard.passes.forms.seeds import Seed
from autoshard.passes.forms.tiles import with_tokens_dealt
from autoshard.passes.forms.waste import find_padding
from autoshard.passes.sharding.annotate import annotate
from autoshard.passes.sharding.tensor.unnamed import choose_tensor_splits

Features = Mapping[Axes, Sequence[Seed]]


class _Regularizer:
    """`_given` are the batch's own dimensions, which are padded on their way in if need be."""

    def __init__(self, step: Compilation) -> None:
        weights = [step.graph.inputs[index] for index in step.inputs.model]
        self._step, self._dimensions = step, Dimensions(step.lineage, weights)
        self._row_axes = seeds.row_axes(step)
        self._token_axes = step.spanning(step.request.context_axes)
        self._given = seeds.batch_rows(step) if self._row_axes else []
        self._rows = [*self._given, *seeds.other_rows(step)] if self._given else []
        for value, dim in self._rows:
            self._dimensions.of(value, dim, through_updates=True)
        self._tokens, own = seeds.sequences(step, self._dimensions)
        self._given += own

    def _forms(self, features: Features, plain: Collection[Dimension] = ()) -> ChosenForms:
        """Claims in the order in which the axes spread, so that each finds the earlier major."""
        claims = Claims(self._step, self._dimensions)
        claims.spread(self._rows, Claim(Role.ROWS, self._row_axes))
        for axes, own in features.items():
            claims.spread(own, Claim(Role.FEATURES, axes))
        claims.spread(self._tokens, Claim(Role.TOKENS, self._token_axes))
        return ChosenForms(claims, plain)

    def _forms_for(
        self, features: Features, groups: Sequence[Group], plain: Collection[Dimension] = ()
    ) -> ChosenForms:
        members, of = {each for group in groups for each in group}, self._dimensions.of
        kept = {axes: [s for s in own if of(*s) in members] for axes, own in features.items()}
        return self._forms(kept, plain)

    def _inputs_under(self, holding: Holding) -> Inputs:
        inputs, values = self._step.inputs, self._step.graph.inputs
        given = {i: values[i].shape for i in inputs.batch if any(holding.made_in(values[i]))}
        split_inside = {
            index: (dim, axes)
            for index in inputs.model
            for dim, length in enumerate(values[index].shape)
            if (axes := holding.feature_axes(values[index], dim))
            if not divides(length, holding.blocks(values[index], dim))
        }
        # No result has the shape of a padded input, so none can take its place.
        carried = {position: i for position, i in inputs.carried.items() if i not in given}
        return dataclasses.replace(
            inputs, carried=carried, is_regular=True, given_shapes=given, split_inside=split_inside
        )

    def _chosen_in_twin(self, forms: ChosenForms) -> list[Seed]:
        """What `TensorParallel` would split if the weights were stored in their forms."""
        step = self._step
        holding = Holding(step, forms, self._given, is_twin=True)
        request = dataclasses.replace(step.request, stored=lambda leaf, shape: None)
        graph = in_forms(step.graph, holding, step.definition)
        twin = Compilation(graph, self._inputs_under(holding), step.target, request)
        annotate(twin)
        choose_tensor_splits(twin)
        return [
            (step.graph.inputs[index], dim)
            for index, constraint in twin.annotations.constraints.items()
            for dim, axes in enumerate(constraint.dims)
            if axes and index not in step.inputs.batch
        ]

    def _settled_forms(self) -> ChosenForms:
        """Those of the rows and tokens, and of the features that will be split where that pays."""
        step, of = self._step, self._dimensions.of
        annotated, uneven = seeds.annotated_features(step, self._dimensions)
        features = {axes: list(own) for axes, own in annotated.items()}
        for strategy in step.request.unnamed_tensor:
            if axes := step.spanning(strategy.axes):
                features.setdefault(axes, []).extend(seeds.open_features(step, axes))
        forms = self._forms(features)
        groups = irregular_groups(forms, (of(*seed) for own in features.values() for seed in own))
        if not groups:
            return forms
        costs, required = Costs(step, forms), {of(*seed) for seed in uneven}
        groups = [group for group in groups if costs.pays(group) or not required.isdisjoint(group)]
        split = {of(*seed) for own in annotated.values() for seed in own}
        if any(split.isdisjoint(group) for group in groups):
            chosen = self._chosen_in_twin(self._forms_for(features, groups))
            split.update(of(*seed) for seed in chosen)
        groups = [group for group in groups if not split.isdisjoint(group)]
        plain = [each for g in groups if costs.moves_activations(g) for each in costs.stored(g)]
        return self._forms_for(features, groups, set(plain))

    def _check_local_statistics(self) -> None:
        step = self._step
        parts = group_size(self._row_axes, step.sizes)
        for value, dim in self._rows if step.request.has_local_statistics else ():
            if step.sizes != step.mesh_sizes and not divides(rows := value.shape[dim], parts):
                raise ShardingError(
                    f"coupling='local' needs micro-batches of equal size, but {rows} rows don't "
                    f"divide among {step.microbatches} of them on each device. Give the batch "
                    f"{padded(rows, parts)} rows, or change the number of micro-batches."
                )

    def run(self) -> bool:
        self._check_local_statistics()
        step, forms = self._step, self._settled_forms()
        rows = {each for each in forms.claims.on if forms.claims.has_role(each, Role.ROWS)}
        if graph := with_tokens_dealt(step, self._dimensions, rows):
            step.start_over(graph)
            return True
        has_forms = any(map(forms.of, forms.claims.on))
        holding = Holding(step, forms, self._given) if has_forms or forms.claims.along else None
        if holding is None or not (has_forms or holding.along):
            step.inputs = dataclasses.replace(step.inputs, is_regular=True)
            return bool(step.annotations.uneven)  # Those weights have a dimension that divides.
        graph, padding = in_forms(step.graph, holding, step.definition), find_padding(step, holding)
        step.inputs = dataclasses.replace(self._inputs_under(holding), padding=padding)
        step.start_over(graph)
        return True


def regularize(step: Compilation) -> bool:
    """Pads, interleaves or repeats the dimensions whose plain blocks would be a poor split.

    Input: the whole graph, and `step.annotations`.
    Output: if anything is irregular, a graph with other shapes inside, and True. Its results and
    its state keep their shapes, and its batch may be longer.
    Example: on four devices, `sum(x)` of the batch `f32[7]` becomes `sum(take(x, 0))` of `f32[8]`,
    in which the `take` puts zero at the last position.
    """
    return _Regularizer(step).run()
