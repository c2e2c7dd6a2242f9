"""A candidate's time and memory in a fraction of a millisecond, by scaling the profile."""

import functools
import math
from typing import NamedTuple

import numpy as np
from jax.sharding import AbstractMesh

from autoshard.ir.collectives import Move
from autoshard.ir.placement import Axes
from autoshard.planner.auto.choice import Choice
from autoshard.planner.auto.probe import CONTEXT, EXPERTS, ROWS, TENSOR, Sending
from autoshard.planner.auto.profile import Profile
from autoshard.planner.auto.structure import Structure
from autoshard.planner.hardware import Hardware
from autoshard.planner.kinds import Kind
from autoshard.planner.links import Links
from autoshard.planner.pipeline import DISPATCH_SECONDS, SHARED_CORES_SLOWDOWN

_UNITS_GATHERED = 3
"""The one in use, the next, and a whole gradient."""
_CALLS_FOR_A_CHUNK = 4
"""Forward and backward, each with its transfer."""
_BACKWARD_SHARE = 2 / 3
_EXPOSED_IN_A_LOOP = 0.8
"""Of FSDP's traffic in scanned layers, as none overlaps another iteration's work."""


class Sketch(NamedTuple):
    seconds: float
    peak_bytes: float


class _Work(NamedTuple):
    """One device's part of the whole model, before FSDP and pipelines divide it further.

    Attributes:
        parts: How many parts each column's arrays are split into.
        exposed: The seconds of the activations' collectives, which compute waits for.
        weights: The bytes of the plain weights and of the experts, and `gradients` likewise.
    """

    parts: np.ndarray
    model: float
    update: float
    exposed: float
    weights: tuple[float, float]
    gradients: tuple[float, float]


class Sketcher:
    def __init__(self, structure: Structure, profile: Profile, hardware: Hardware) -> None:
        """`hardware` must have its `node_size`, as there are no devices to count."""
        self._structure, self._profile, self._hardware = structure, profile, hardware
        columns = map(np.array, zip(*profile.spreads, strict=True))
        kinds, self._rows, self._tensor, self._sequence, self._context, self._experts = columns
        self._kinds, self._is_activation = kinds, kinds == Kind.ACTIVATION
        is_split = self._rows | self._sequence | self._context | (self._tensor > 0)
        self._over_rows = (profile.touches & self._rows).any(axis=1)
        self._updates = ~(profile.touches & self._is_activation & is_split).any(axis=1)
        self._gradients = np.zeros(len(kinds))
        self._sendings: list[tuple[Sending, int, int, float]] = []
        for sending, (count, size) in profile.sendings.items():
            column = profile.spreads.index(sending.spread)
            if sending.spread.kind is Kind.ACTIVATION or sending.role == TENSOR:
                self._sendings.append((sending, column, count, size / count))
            elif sending.role == (ROWS if structure.rows > 1 else CONTEXT):
                self._gradients[column] += size
        self._links = functools.cache(self._make_links)
        self._work = functools.cache(self._find_work)
        self._share_dividing = functools.cache(structure.share_dividing)

    def __call__(self, choice: Choice) -> Sketch:
        links = self._links(choice.shape, choice.pipeline)
        work = self._work(choice._replace(sharded=(), stage=0, reshards=True, chunks=1))
        others = tuple(axis for axis in choice.sharded if axis not in choice.experts)
        shards = self._shards(choice.devices(choice.sharded)), self._shards(choice.devices(others))
        return Sketch(self._seconds(choice, work, links, shards), self._bytes(choice, work, shards))

    def _make_links(self, shape: tuple[tuple[str, int], ...], stage_axes: Axes) -> Links:
        names, sizes = zip(*shape, strict=True)
        return Links.of(AbstractMesh(sizes, names), self._hardware, stage_axes)

    def _shards(self, devices: int) -> float:
        """A weight that does not divide stays whole."""
        share = self._share_dividing(devices)
        return 1 / (1 - share + share / devices)

    def _find_work(self, choice: Choice) -> _Work:
        profile, hardware, count = self._profile, self._hardware, choice.microbatches
        links, tensor = self._links(choice.shape, choice.pipeline), choice.devices(choice.tensor)
        by_tensor = (self._tensor > 0) & (self._tensor % tensor == 0)
        parts = (
            np.where(self._rows, float(choice.devices(choice.rows) * count), 1.0)
            * np.where(by_tensor | (self._sequence & choice.sequence), tensor, 1)
            * np.where(self._context, choice.devices(choice.context), 1)
            * np.where(self._experts, choice.devices(choice.experts), 1)
        )
        arithmetic = profile.arithmetic / (profile.touches * parts).max(axis=1, initial=1)
        combine = np.add if hardware.platform == "cpu" else np.maximum
        busy = combine(arithmetic, (profile.traffic / parts).sum(axis=1))
        runs = profile.runs * np.where(self._over_rows, count, 1) * links.crowding
        update = float((runs * busy)[self._updates].sum())
        model = float((runs * (busy + hardware.kernel_seconds)).sum()) - update
        axes = {
            ROWS: choice.rows,
            TENSOR: choice.tensor,
            CONTEXT: choice.context,
            EXPERTS: choice.experts,
        }
        exposed = 0.0
        for (role, move, spread, unless), column, times, size in self._sendings:
            group = axes[role]
            if not group or (unless and unless % tensor == 0):
                continue
            # Over its own axes a sum is whole, and a gather makes its operand so.
            if role == TENSOR and spread.sequence and choice.sequence:
                size *= tensor
            elif move is Move.ALL_GATHER and not unless:
                size *= choice.devices(group) if role != TENSOR or by_tensor[column] else 0
            if move is Move.REDUCE_SCATTER:
                size /= choice.devices(group)
            seconds = links.seconds(move, size / parts[column], group)
            exposed += seconds * times * (count if spread.rows else 1)

        def by_group(row: np.ndarray) -> tuple[float, float]:
            each, are_apart = row / parts, self._experts & bool(choice.experts)
            return float(each[~are_apart].sum()), float(each[are_apart].sum())

        weights, gradients = by_group(profile.weights), by_group(self._gradients)
        return _Work(parts, model, update, exposed, weights, gradients)

    def _busiest_share(self, choice: Choice) -> float:
        """Of the model, on one stage. The last chunk also has the head."""
        if (stages := choice.devices(choice.pipeline)) == 1:
            return 1.0
        (layers, layer, head), count = self._structure.layers, stages * choice.chunks
        head /= layer
        if self._structure.stack:
            return (layers / stages + head) / (layers + head)
        each = (layers + head) / count
        busiest = min(
            max(k * choice.chunks, k * (choice.chunks - 1) + head + layers - k * (count - 1), head)
            for k in (max(math.floor(each), 1), math.ceil(each))
        )
        return busiest / (layers + head)

    def _state_seconds(
        self, choice: Choice, work: _Work, links: Links, share: float
    ) -> tuple[float, float]:
        """Of the collectives on weights and gradients: beside the model's work, and after it."""
        count, units = choice.microbatches, max(self._structure.layers[0] * share, 1)
        is_staged, trains = bool(choice.pipeline), self._structure.trains
        beside = after = 0.0
        for weights, gradients, own in zip(
            work.weights, work.gradients, ((), choice.experts), strict=True
        ):
            if not weights:
                continue
            sharded = [axis for axis in choice.sharded if axis not in own]
            copies = [a for a in (*choice.rows, *choice.context) if a not in (*sharded, *own)]
            shard = gradients * share / choice.devices(tuple(sharded))
            gather = units * links.seconds(Move.ALL_GATHER, weights * share / units, sharded)
            scatter = units * links.seconds(Move.REDUCE_SCATTER, shard / units, sharded) * trains
            summing = links.seconds(Move.ALL_REDUCE, shard, copies) * trains
            if is_staged or (count > 1 and choice.stage < 2):
                after += scatter
            else:
                beside += scatter * count
            if is_staged or count > 1 or (self._structure.stack and not sharded):
                after += summing
            else:
                beside += summing
            if is_staged or choice.stage < 3:
                after += gather * (trains or is_staged)
            else:
                beside += gather * count * (1 + (choice.reshards and trains))
        return beside, after

    def _seconds(
        self, choice: Choice, work: _Work, links: Links, shards: tuple[float, float]
    ) -> float:
        hardware, count = self._hardware, choice.microbatches
        stages, share = choice.devices(choice.pipeline), self._busiest_share(choice)
        beside, after = self._state_seconds(choice, work, links, share)
        sums = sum(work.gradients) / (shards[0] if choice.stage > 1 and stages == 1 else 1)
        summing = 3 * sums * count / hardware.memory_bandwidth * links.crowding * (count > 1)
        model = (work.model + work.exposed + summing) * share
        after += work.update * share / shards[0]
        if hardware.platform == "cpu":
            model += beside
        else:
            hidden = model * (1 if choice.stage == 3 else _BACKWARD_SHARE)
            in_loop = self._structure.stack and choice.sharded
            least = _EXPOSED_IN_A_LOOP if in_loop else 1 / max(self._structure.layers[0], 2)
            model += max(beside - hidden, beside * least)
        if stages == 1:
            return model + after
        tasks = count * choice.chunks
        sent = max((s / work.parts[c] for _, c, _, s in self._sendings if self._rows[c]), default=0)
        model += 2 * tasks * links.seconds(Move.PERMUTE, sent, choice.pipeline)
        alone = model * (tasks + stages - 1) / tasks + after
        on_a_host = 1 if hardware.torus_dims else links.devices_in_node(choice.pipeline)
        dispatch = DISPATCH_SECONDS * _CALLS_FOR_A_CHUNK * tasks * on_a_host
        if not hardware.cores:
            return max(alone, dispatch)
        sharing = links.devices_in_node(links.sizes) / (hardware.cores * links.crowding)
        busy = (model + after) / (share * stages)
        return max(alone, busy * sharing * SHARED_CORES_SLOWDOWN) + dispatch

    def _bytes(self, choice: Choice, work: _Work, shards: tuple[float, float]) -> float:
        profile, count, stage = self._profile, choice.microbatches, choice.stage
        stages, (layers, layer, head) = choice.devices(choice.pipeline), self._structure.layers
        share, kinds = self._busiest_share(choice), self._kinds
        is_sharded = (
            (kinds == Kind.OPTIMIZER)
            | ((kinds == Kind.GRADIENT) & (stage > 1 and stages == 1))
            | ((kinds == Kind.PARAMETER) & (stage > 2))
        )
        scale = np.where(self._is_activation, 1, share) / work.parts
        scale /= np.where(is_sharded, np.where(self._experts, shards[1], shards[0]), 1)
        held = float((profile.reserved * scale * np.where(self._rows, count, 1)).sum())
        if stages > 1:
            ahead = stages + (stages - 1) / choice.chunks * (choice.chunks > 1)
            scale *= np.where(self._is_activation, min(ahead, count) / stages, 1)
        if count > 1:
            accumulating = stage > 1 and stages == 1
            held += sum(
                size * share / (parts if accumulating else 1)
                for size, parts in zip(work.gradients, shards, strict=True)
            )
            scale *= np.where(kinds == Kind.GRADIENT, 1 / layers, 1)
        unit = sum(work.weights) * max(layer, head / 2) / (layers * layer + head)
        if stage == 3 and (stages > 1 or not choice.reshards):
            held += sum(work.weights) * share
        elif stage > 1 and stages == 1:
            held += unit * (_UNITS_GATHERED if stage == 3 else 1)
        return held + float((profile.moments * scale).sum(axis=1).max())
