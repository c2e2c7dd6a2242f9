"""The cheapest sequence of collectives from one placement to another."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from autoshard.ir.collectives import Move, ring_traffic
from autoshard.ir.placement import Axes, AxisSizes, Placement, Shape, group_size
from autoshard.ir.time_axis import TIME

# Of routes that send the same, the one with fewer steps wins.
_STEP_COST = 1e-6


class Hop(NamedTuple):
    move: Move
    params: dict[str, Any]
    to: Placement


class Route(NamedTuple):
    cost: float
    hops: tuple[Hop, ...]


def _runs(axes: Axes) -> Iterator[Axes]:
    return (axes[start:end] for start, end in itertools.combinations(range(len(axes) + 1), 2))


def _hops(now: Placement, goal: Placement, sizes: AxisSizes) -> Iterator[Hop]:
    """The moves from `now`. Only a dimension's minor axes can leave it; new ones join as minor."""
    due = tuple(axis for axis in now.partial if axis not in goal.partial)

    def reduced(placement: Placement, axes: Axes) -> Placement:
        left = tuple(axis for axis in now.partial if axis not in axes)
        return Placement(placement.dims, left, now.reduction if left else "sum")

    for dim, wanted in enumerate(goal.dims):
        for axes in _runs(wanted):
            joined = now.with_dim(dim, now.dims[dim] + axes)
            if set(axes).isdisjoint((*now.axes, *now.partial)):
                yield Hop(Move.KEEP_SHARD, {"axes": axes, "dim": dim}, joined)
            elif set(axes) <= set(due) and now.reduction == "sum":
                yield Hop(Move.REDUCE_SCATTER, {"axes": axes, "dim": dim}, reduced(joined, axes))
    if due:
        yield Hop(Move.ALL_REDUCE, {"axes": due, "reduction": now.reduction}, reduced(now, due))
    for dim, held in enumerate(now.dims):
        for start in range(len(held)):
            axes, left = held[start:], now.with_dim(dim, held[:start])
            yield Hop(Move.ALL_GATHER, {"axes": axes, "dim": dim}, left)
            for other, theirs in enumerate(now.dims):
                if other != dim and goal.dims[other]:
                    params = {"axes": axes, "dim": dim, "to_dim": other}
                    yield Hop(Move.ALL_TO_ALL, params, left.with_dim(other, theirs + axes))
    same_tiles = all(
        group_size(a, sizes) == group_size(b, sizes)
        for a, b in zip(now.dims, goal.dims, strict=True)
    )
    if same_tiles and now.dims != goal.dims and not now.partial:
        axes = tuple(axis for axis in sizes if axis in (*now.axes, *goal.axes))
        params = {"axes": axes, "before": now.dims, "after": goal.dims}
        yield Hop(Move.PERMUTE, params, Placement(goal.dims))
    if now.dims == goal.dims and not due:
        missing = tuple(axis for axis in goal.partial if axis not in now.partial)
        yield Hop(Move.KEEP_ON_FIRST, {"axes": missing}, goal)


def _hops_in_time(
    now: Placement, goal: Placement, sizes: AxisSizes, scattered_early: Axes
) -> Iterator[Hop]:
    """The moves from `now` that the time axis allows.

    Time takes hops of its own. Sums go over time first, so that devices reduce once a step.
    """
    due = set(now.partial).difference(goal.partial)
    scatters_first = now.reduction == "sum" and due.intersection(scattered_early, goal.axes)
    if TIME in due and not scatters_first:
        left = tuple(axis for axis in now.partial if axis != TIME)
        after = Placement(now.dims, left, now.reduction if left else "sum")
        yield Hop(Move.ALL_REDUCE, {"axes": (TIME,), "reduction": now.reduction}, after)
        return
    for hop in _hops(now, goal, sizes):
        axes = hop.params["axes"]
        if hop.move is Move.KEEP_ON_FIRST and TIME in axes:
            after = now._replace(partial=tuple(sorted((*now.partial, TIME))))
            yield Hop(hop.move, {"axes": (TIME,)}, after)
        elif TIME not in axes or (
            axes == (TIME,) and hop.move in (Move.KEEP_SHARD, Move.ALL_GATHER)
        ):
            yield hop


def find_route(
    shape: Shape, start: Placement, goal: Placement, sizes: AxisSizes, scattered_early: Axes = ()
) -> Route:
    """Dijkstra's search over placements, by the share of the array that a device sends."""
    if start.reduction != "sum" and goal.partial:
        first = find_route(shape, start, Placement(goal.dims), sizes)
        last = find_route(shape, Placement(goal.dims), goal, sizes)
        return Route(first.cost + last.cost, first.hops + last.hops)
    arrival = itertools.count()
    frontier: list[tuple[float, int, Placement, tuple[Hop, ...]]] = [(0.0, 0, start, ())]
    settled = set()
    while True:
        cost, _, now, hops = heapq.heappop(frontier)
        if now == goal:
            return Route(cost, hops)
        if now in settled:
            continue
        settled.add(now)
        for hop in _hops_in_time(now, goal, sizes, scattered_early):
            if hop.to.fits(shape, sizes):
                share = 1 / group_size(hop.to.axes, sizes)
                sent = ring_traffic(hop.move, share, group_size(hop.params["axes"], sizes))
                # Gathering over time ends micro-batching, so it is the last resort.
                sent += hop.move is Move.ALL_GATHER and TIME in hop.params["axes"]
                heapq.heappush(
                    frontier, (cost + sent + _STEP_COST, next(arrival) + 1, hop.to, (*hops, hop))
                )
