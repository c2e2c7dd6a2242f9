"""Chooses the dimension that each large weight is split on, by the bytes that would be sent.

There is one decision for each weight, and one for each dimension group: whether it is split.
Only the forward pass is read; the backward pass sends the transpose of each of its collectives.
Weights and groups that are connected alike share their decisions.
"""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from autoshard.cost.timing import unfused_seconds
from autoshard.hardware.chips import Hardware
from autoshard.hardware.links import Links
from autoshard.ir.graph import Value
from autoshard.ir.loops import runs
from autoshard.ir.origin import Phase
from autoshard.ir.placement import Axes, group_size
from autoshard.passes.analysis.dimension_groups import DimensionGroup, DimensionGroups
from autoshard.passes.analysis.dimensions import Visit
from autoshard.passes.analysis.flow import Node
from autoshard.passes.analysis.lineage import is_lookup, is_product
from autoshard.passes.compilation import Compilation
from autoshard.passes.sharding.propagation import Guide
from autoshard.passes.sharding.tensor.charges import Charges, Decision, against
from autoshard.rules.rule import dim_of

_LAUNCH = 0.1
"""What starting a collective costs, in typical activations. It is a guess, and relative so that a
small copy of a model is split as the model is.
"""
_WITH_GRADIENTS = 3
"""A product's backward pass is two more of its size."""


_OUT_OF_THE_QUESTION = 100  # Any number that outweighs the real charges.

_TIE = 1e-3
"""Of a launch. Otherwise equal choices go to the earlier dimension, as heads before depth."""


@dataclass(frozen=True)
class LargeWeight:
    """A large weight, with the dimensions that it may be split on and the nodes that apply it."""

    name: str
    value: Value
    dims: Sequence[int]
    visits: Sequence[Visit]
    uses: Sequence[Visit]


def _priced_links(links: Links) -> Links:
    """The links and chip to price the choice for.

    Simulated devices rehearse for accelerators, so the stock CPU is priced as one H100 node.
    """
    if links.hardware.name != "cpu":
        return links
    return Links(Hardware.named("h100"), links.sizes, inside=links.sizes, crowding=1)


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _activations(use: Visit) -> Iterator[tuple[Value, bool, dict[int, int | None]]]:
    """The node's other values, whether each is a result, and where the weight's dimensions lie."""
    node = use.node
    for side, (value, dims) in enumerate(node.sides()):
        if side != use.operand and value.shape:
            lying = {own: dim_of(dims, factor) for own, factor in use.factors.items()}
            yield value, side >= len(node.inputs), lying


class Chooser:
    """States the choice for some axes as an integer program, in units of one launch."""

    def __init__(self, step: Compilation, weights: Sequence[LargeWeight], axes: Axes) -> None:
        lineage, sizes = step.lineage, step.mesh_sizes
        self._lineage, self._weights, self._charges = lineage, weights, Charges()
        self._splits_tokens = axes[0] in step.request.sequence_axes
        self._data_devices = group_size(step.request.data_axes, sizes)
        links = _priced_links(step.target.links)
        self._hardware, self._seconds_a_byte = links.hardware, links.seconds_a_byte(axes)
        self._share_saved = 1 - 1 / group_size(axes, sizes)
        between = lineage.forward - {visit.node for weight in weights for visit in weight.visits}
        self._groups = DimensionGroups(lineage.flow, between, axes[0], group_size(axes, sizes))
        self._runs = {
            value: count
            for op, count, _ in runs(step.graph)
            if count > 1
            for value in (*op.inputs, *op.outputs)
        }
        self._ports: dict[DimensionGroup, list[tuple[LargeWeight, int, bool]]] = defaultdict(list)
        self._ends: list[list[DimensionGroup]] = [self._connect(weight) for weight in weights]
        self._classes = self._classify_weights()
        self._is_split = {
            group: self._charges.decision(
                frozenset(Counter((self._classes[w.name], *port) for w, *port in ports).items())
            )
            for group, ports in self._ports.items()
        }
        applied = [r for weight in weights for use in weight.uses for r in use.node.outputs]
        self._launch = _LAUNCH * statistics.median(map(self._bytes, applied)) or 1.0
        self._has_cotangent = lineage.reached_from(step.graph.inputs[i] for i in step.inputs.model)

    def _connect(self, weight: LargeWeight) -> list[DimensionGroup]:
        ends = []
        for use in weight.uses:
            for value, is_result, lying in _activations(use):
                for own, dim in lying.items():
                    if dim is not None:
                        ends.append(self._groups.through(value, dim))
                        self._ports[ends[-1]].append((weight, own, is_result))
        return ends

    def _classify_weights(self) -> dict[str, int]:
        """Numbers weights alike that look so. Links of a plain chain stay apart, to alternate."""
        numbers: dict[Hashable, int] = {}
        looks = {
            group: numbers.setdefault(
                frozenset(Counter((w.value.shape, *port) for w, *port in ports).items()),
                len(numbers),
            )
            for group, ports in self._ports.items()
        }
        classes: dict[str, int] = {}
        for weight, ends in zip(self._weights, self._ends, strict=True):
            seen = tuple(looks[group] for group in ends)
            is_link = len(set(seen)) < len(set(ends)) and len(weight.uses) == 1
            look = weight.name if is_link else (weight.value.shape, tuple(weight.dims), seen)
            classes.setdefault(weight.name, numbers.setdefault(look, len(numbers)))
        return classes

    def _bytes(self, value: Value) -> float:
        return value.nbytes / (self._data_devices if value in self._lineage.from_data else 1)

    def _send(self, purpose: Hashable, value: Value, times: int, *causes: Decision) -> None:
        """Charges a collective that sends `value` once, like a gather, or twice, like a sum."""
        cost = (1 + times * self._bytes(value) / self._launch) * self._runs.get(value, 1)
        self._charges.charge((purpose, value), cost, *causes)

    def _send_back(self, purpose: str, value: Value, times: int, *causes: Decision) -> None:
        if self._is_differentiated(value):
            self._send((purpose, "cotangent"), value, times, *causes)

    def _is_differentiated(self, value: Value) -> bool:
        if value not in self._has_cotangent or not _is_float(value):
            return False
        users = self._lineage.flow.consumers.get(value, ())
        return any(node.phase is Phase.FORWARD for node, _ in users)

    def _choice(self, weight: LargeWeight, dim: int) -> Decision:
        return self._charges.decision((self._classes[weight.name], dim))

    def _charge_groups(self) -> None:
        for group, is_split in self._is_split.items():
            for value in group.gathered:
                self._send("gather", value, 1, is_split)
            for value in group.summed:
                self._send("sum", value, 2, is_split)
            for value in group.sliced:
                self._send_back("gather", value, 1, is_split)
            for value in group.broadcast:
                self._send_back("sum", value, 2, is_split)
        for node, crossing in self._groups.crossing.items():
            for one, other in itertools.combinations(dict.fromkeys(crossing.values()), 2):
                largest = max((*node.inputs, *node.outputs), key=self._bytes)
                self._send("exchange", largest, 2, self._is_split[one], self._is_split[other])
            if crossing and node.op is not None and is_product(node):
                # Attention has no weights, but must not be repeated on every device for that.
                seconds = _WITH_GRADIENTS * unfused_seconds(node.op, self._hardware)
                work = self._share_saved * seconds / self._seconds_a_byte / self._launch
                work *= self._runs.get(node.outputs[0], 1) / self._data_devices
                whole = (against(self._is_split[group]) for group in crossing.values())
                self._charges.charge(node, work, *whole)

    def _charge_use(self, use: Visit, own: int, chosen: Decision) -> None:
        held = use.value
        if own not in use.factors:
            self._send("gather", held, 1, chosen)
        for value, is_result, lying in _activations(use):
            known = {d: self._is_split[s] for d, s in self._groups.known(value).items()}
            dim = lying.get(own)
            others = [is_split for d, is_split in known.items() if d != dim]
            if own not in lying:  # The weight is gathered, and the node runs whole.
                for is_split in known.values():
                    self._send("gather", value, 1, chosen, is_split)
            elif is_result and dim is None:
                self._send("sum", value, 2, chosen)
                for is_split in others:
                    self._send_back("scatter", value, 0, chosen, is_split)
                    if self._splits_tokens:  # This sum is to be scattered by tokens instead.
                        self._send("features", value, _OUT_OF_THE_QUESTION, chosen, is_split)
            elif is_result and dim is not None:
                sent = value if _computes(use.node) else held
                self._send("leave", sent, 1, chosen, against(known[dim]))
                self._charges.charge(("stop", value), _TIE, chosen, against(known[dim]))
            else:
                if dim is None:
                    self._send_back("sum", value, 2, chosen)
                else:
                    self._send_back("gather", value, 1, chosen, against(known[dim]))
                # A gather and the scatter of its cotangent send what the sum alone would.
                times = 0 if dim is None and self._is_differentiated(value) else 1
                for is_split in others:
                    self._send("enter", value, times, chosen, is_split)

    def run(self) -> tuple[list[int], Guide]:
        """Each weight's dimension, and what propagation must know to arrive at that layout."""
        self._charge_groups()
        for weight in self._weights:
            self._charges.exactly_one([self._choice(weight, dim) for dim in weight.dims])
            for dim in weight.dims:
                chosen = self._choice(weight, dim)
                self._charges.charge((weight.name, dim), _TIE * dim, chosen)
                for use in weight.uses:
                    self._charge_use(use, dim, chosen)
        taken = self._charges.cheapest()
        dims = [next(d for d in w.dims if self._choice(w, d) in taken) for w in self._weights]
        return dims, self._guide(dims, taken)

    def _guide(self, dims: Sequence[int], taken: Collection[Decision]) -> Guide:
        guide = Guide()
        for weight, own in zip(self._weights, dims, strict=True):
            is_fenced = self._fence(weight, own, taken, guide)
            for node, *_, factors in self._lineage.visits(weight.value, forward_only=False):
                applies = _computes(node) and own in factors and not self._lineage.is_update(node)
                if applies:
                    guide.factors.setdefault(node, factors[own])
                    if is_fenced and factors[own] not in node.rule.reductions:
                        guide.seen_as[node.outputs[0]] = None
            for node, factor, is_sum in self._lineage.gradient_path(weight.value, own):
                if is_sum and is_product(node):
                    guide.factors.setdefault(node, factor)
        return guide

    def _fence(
        self, weight: LargeWeight, own: int, taken: Collection[Decision], guide: Guide
    ) -> bool:
        """Keeps the split off the groups that are better left whole, and says if there are any."""
        is_fenced = False
        for use in weight.uses:
            for value, is_result, lying in _activations(use):
                dim = lying.get(own)
                if dim is not None and self._is_split[self._groups.known(value)[dim]] not in taken:
                    is_fenced = True
                    if not is_result:
                        guide.sliced_late[value] = dim
                    elif not _computes(use.node):
                        guide.factors[use.node] = None
        return is_fenced


def _computes(node: Node) -> bool:
    """Whether it multiplies by the weight or looks it up, rather than adding or broadcasting it."""
    return is_product(node) or is_lookup(node)
