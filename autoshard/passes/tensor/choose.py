"""Chooses the dimension that each large weight is split on, by the bytes that would be sent.

There is one decision for each weight, and one for each strand of activations: whether it is split.
Only the forward pass is read; the backward pass sends the transpose of each of its collectives.
Weights and strands that are connected alike share their decisions.
"""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from autoshard.ir.flops import flops
from autoshard.ir.graph import Graph, Value
from autoshard.ir.origin import Phase
from autoshard.passes.flow import Node
from autoshard.passes.lineage import Lineage, Visit, dim_of, is_lookup, is_product
from autoshard.passes.propagate import Guide
from autoshard.passes.strands import Strand, Strands
from autoshard.passes.tensor.charges import Charges, Decision, against

_LAUNCH = 0.1
"""What starting a collective costs, in typical activations."""

_FLOPS_A_BYTE = 700
_READS_A_BYTE = 3
"""Accelerators do about this much of a product, with its gradients, while they send one byte."""

_OUT_OF_THE_QUESTION = 100

_TIE = 1e-3
"""Of a launch. Otherwise equal choices go to the earlier dimension, as heads before depth."""


@dataclass(frozen=True)
class Weight:
    """A large weight, with the dimensions that it may be split on and the nodes that apply it."""

    name: str
    value: Value
    dims: Sequence[int]
    visits: Sequence[Visit]

    @property
    def uses(self) -> list[Visit]:
        return [visit for visit in self.visits if visit.meets_data]


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _runs(graph: Graph, count: int = 1) -> Iterator[tuple[Value, int]]:
    """How often a step makes each value that lies in a loop."""
    if count > 1:
        yield from ((value, count) for value in graph.inputs)
        yield from ((value, count) for op in graph.ops for value in op.outputs)
    for op in graph.ops:
        for region in op.regions:
            yield from _runs(region, count * op.params.get("length", 1))


def _activations(use: Visit) -> Iterator[tuple[Value, bool, dict[int, int | None]]]:
    """The node's other values, whether each is a result, and where the weight's dimensions lie."""
    node = use.node
    sides = zip((*node.operands, *node.results), (*node.rule.operands, *node.rule.results))  # noqa: B905
    for place, (value, dims) in enumerate(sides):
        if place != use.place and value.shape:
            lying = {own: dim_of(dims, factor) for own, factor in use.factors.items()}
            yield value, place >= len(node.operands), lying


class _Chooser:
    def __init__(
        self,
        graph: Graph,
        lineage: Lineage,
        weights: Sequence[Weight],
        strands: Strands,
        data_devices: int,
        splits_tokens: bool,
    ) -> None:
        self._splits_tokens = splits_tokens
        self._lineage, self._weights, self._strands = lineage, weights, strands
        self._data_devices, self._runs, self._charges = data_devices, dict(_runs(graph)), Charges()
        self._ports: dict[Strand, list[tuple[Weight, int, bool]]] = defaultdict(list)
        self._ends: list[list[Strand]] = [self._connect(weight) for weight in weights]
        self._groups = self._group_weights()
        self._is_split = {
            strand: self._charges.decision(
                frozenset(Counter((self._groups[w.name], *port) for w, *port in ports).items())
            )
            for strand, ports in self._ports.items()
        }
        applied = [r for weight in weights for use in weight.uses for r in use.node.results]
        self._launch = _LAUNCH * statistics.median(map(self._bytes, applied)) or 1.0
        self._has_cotangent = lineage.descendants(
            value for value in graph.inputs if _is_float(value) and value not in lineage.from_data
        )

    def _connect(self, weight: Weight) -> list[Strand]:
        ends = []
        for use in weight.uses:
            for value, is_result, lying in _activations(use):
                for own, dim in lying.items():
                    if dim is not None:
                        ends.append(self._strands.through(value, dim))
                        self._ports[ends[-1]].append((weight, own, is_result))
        return ends

    def _group_weights(self) -> dict[str, int]:
        """The links of a plain chain look alike too, but each decides alone, to alternate."""
        numbers: dict[Hashable, int] = {}
        looks = {
            strand: numbers.setdefault(
                frozenset(Counter((w.value.shape, *port) for w, *port in ports).items()),
                len(numbers),
            )
            for strand, ports in self._ports.items()
        }
        groups: dict[str, int] = {}
        for weight, ends in zip(self._weights, self._ends, strict=True):
            seen = tuple(looks[strand] for strand in ends)
            is_link = len(set(seen)) < len(set(ends)) and len(weight.uses) == 1
            look = weight.name if is_link else (weight.value.shape, tuple(weight.dims), seen)
            groups.setdefault(weight.name, numbers.setdefault(look, len(numbers)))
        return groups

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
        return any(node.op and node.op.origin.phase is Phase.FORWARD for node, _ in users)

    def _choice(self, weight: Weight, dim: int) -> Decision:
        return self._charges.decision((self._groups[weight.name], dim))

    def _charge_strands(self) -> None:
        for strand, is_split in self._is_split.items():
            for value in strand.gathered:
                self._send("gather", value, 1, is_split)
            for value in strand.summed:
                self._send("sum", value, 2, is_split)
            for value in strand.sliced:
                self._send_back("gather", value, 1, is_split)
            for value in strand.broadcast:
                self._send_back("sum", value, 2, is_split)
        for node, crossing in self._strands.crossing.items():
            for one, other in itertools.combinations(dict.fromkeys(crossing.values()), 2):
                largest = max((*node.operands, *node.results), key=self._bytes)
                self._send("exchange", largest, 2, self._is_split[one], self._is_split[other])
            if crossing and node.op is not None and is_product(node):
                # Attention has no weights, but must not be repeated on every device for that.
                touched = sum(value.nbytes for value in (*node.operands, *node.results))
                work = (flops(node.op) / _FLOPS_A_BYTE + touched / _READS_A_BYTE) / self._launch
                work *= self._runs.get(node.results[0], 1) / self._data_devices
                whole = (against(self._is_split[strand]) for strand in crossing.values())
                self._charges.charge(node, work, *whole)

    def _charge_use(self, use: Visit, own: int, chosen: Decision) -> None:
        held = use.node.operands[use.place]
        if own not in use.factors:
            self._send("gather", held, 1, chosen)
        for value, is_result, lying in _activations(use):
            known = {d: self._is_split[s] for d, s in self._strands.known(value).items()}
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
        self._charge_strands()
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
            for node, _, factors, _ in self._lineage.visits(weight.value, 1):
                applies = _computes(node) and own in factors and not self._lineage.is_update(node)
                if applies:
                    guide.factors.setdefault(node, factors[own])
                    if is_fenced and factors[own] not in node.rule.reductions:
                        guide.seen_as[node.results[0]] = None
            for node, factor, is_sum in self._lineage.gradient_path(weight.value, own):
                if is_sum and is_product(node):
                    guide.factors.setdefault(node, factor)
        return guide

    def _fence(self, weight: Weight, own: int, taken: Collection[Decision], guide: Guide) -> bool:
        """Keeps the split off the strands that are better left whole, and says if there are any."""
        is_fenced = False
        for use in weight.uses:
            for value, is_result, lying in _activations(use):
                dim = lying.get(own)
                if dim is not None and self._is_split[self._strands.known(value)[dim]] not in taken:
                    is_fenced = True
                    if not is_result:
                        guide.sliced_late[value] = dim
                    elif not _computes(use.node):
                        guide.factors[use.node] = None
        return is_fenced


def _computes(node: Node) -> bool:
    """Otherwise the weight is only added or broadcast, and is smaller than the result."""
    return is_product(node) or is_lookup(node)


def choose_dims(
    graph: Graph,
    lineage: Lineage,
    weights: Mapping[int, Weight],
    axis: str,
    devices: int,
    data_devices: int,
    splits_tokens: bool,
) -> tuple[dict[int, int], Guide]:
    """Each weight's dimension, and what propagation must know to arrive at the same layout."""
    taken = {visit.node for weight in weights.values() for visit in weight.visits}
    strands = Strands(lineage.flow, lineage.forward - taken, axis, devices)
    chooser = _Chooser(graph, lineage, [*weights.values()], strands, data_devices, splits_tokens)
    dims, guide = chooser.run()
    return dict(zip(weights, dims, strict=True)), guide
