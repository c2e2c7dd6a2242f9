"""Turns a pipeline's `split` into positions among the forward operations."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from autoshard.errors import ShardingError
from autoshard.ir.graph import Op
from autoshard.ir.leaves import Leaf, covers, names, near_matches
from autoshard.passes.pipeline.options import wrong_number_of_cuts
from autoshard.strategies import SplitPoint

Split = Mapping[str, SplitPoint]

_NUMBERED = re.compile(r"(.*_)?\d+")


@dataclass(frozen=True)
class Forward:
    """A step's forward operations, in order of execution.

    Attributes:
        reads: For each operation, the weights that it reads.
        costs: Each operation's FLOPs, with those of its backward pass.
    """

    ops: Sequence[Op]
    reads: Sequence[Sequence[Leaf]]
    costs: Sequence[float]

    def spans(self) -> dict[str, tuple[int, int]]:
        """Where each module's first call, or else each subtree's reading, begins and ends."""
        found: dict[str, tuple[int, int]] = {}
        for position, leaves in enumerate(self.reads):
            for path in {
                p
                for leaf in leaves
                for text in (leaf.model_path, leaf.name)
                for p in _prefixes(text)
            }:
                found[path] = found.get(path, (position,))[0], position + 1
        calls: dict[str, list[tuple[int, int]]] = defaultdict(list)
        running: set[str] = set()
        for position, op in enumerate(self.ops):
            module = op.origin.module
            inside = set(_prefixes(module))
            # An operation of the caller, like a residual sum, does not end a container of layers.
            running = {
                path
                for path in running
                if path in inside or not module or path.startswith(f"{module}.")
            }
            for path in inside:
                start = calls[path].pop()[0] if path in running else position
                calls[path].append((start, position + 1))
            running |= inside
        arguments = {
            leaf.name.removesuffix(leaf.model_path) for leaves in self.reads for leaf in leaves
        }
        # Several models may have a path. A name takes the call that reads its own weights.
        named = {
            start + path: span
            for start in arguments
            for path, spans in calls.items()
            for span in spans
            if start + path in found and span[0] <= found[start + path][0] < span[1]
        }
        first = {path: spans[0] for path, spans in calls.items()}
        return dict(sorted((found | first | named).items(), key=lambda item: (item[1], item[0])))


def _prefixes(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def _unknown(path: str, spans: Mapping[str, tuple[int, int]]) -> ShardingError:
    return ShardingError(
        f"Pipeline's split path {path!r} matches no module or weight that the forward pass uses."
        f"{near_matches(path, spans)}"
    )


def by_prefix(forward: Forward, prefix: str, count: int) -> Split:
    """Cuts between the numbered layers under `prefix`, so that chunks get even numbers of them."""
    spans = forward.spans()
    layers = [
        path
        for path in spans
        if (numbered := re.fullmatch(r"(.*)[._]\d+", path))
        and names(prefix.removesuffix(".*"), numbered[1])
    ]
    if not layers:
        if not any(covers(prefix, path) for path in spans):
            raise _unknown(prefix, spans)
        raise ShardingError(
            f"Pipeline's split {prefix!r} holds no numbered or stacked layers. "
            "Name their container, or give cuts."
        )
    if len(layers) < count:
        raise ShardingError(
            f"{prefix!r} has {len(layers)} layers, too few for {count} chunks: a stage would be "
            "empty. Use fewer stages or chunks."
        )
    return {layers[len(layers) * chunk // count - 1]: SplitPoint.END for chunk in range(1, count)}


def _balanced(costs: Sequence[float], count: int) -> list[int]:
    """Where to cut `costs` into `count` runs, so that the sum of their squares is least."""
    totals = [0.0, *itertools.accumulate(costs)]
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for _ in range(count):
        best = {
            end: min(
                (cost + (totals[end] - totals[start]) ** 2, [*cuts, start])
                for start, (cost, cuts) in best.items()
                if start < end
            )
            for end in range(min(best) + 1, len(totals))
        }
    return best[len(costs)][1][1:]


def by_cost(forward: Forward, count: int) -> Split:
    """Cuts where repeated blocks begin if there are enough, else at any module or weight."""
    spans = forward.spans()
    leaves = {leaf.name: leaf for leaves in forward.reads for leaf in leaves}.values()

    def block(path: str) -> str:
        return next(
            (p for p in _prefixes(path) if _NUMBERED.fullmatch(p.rpartition(".")[2])), module(path)
        )

    def module(path: str) -> str:
        return path.rpartition(".")[0] or path

    def group_of(leaf: Leaf, grouping: Callable[[str], str]) -> str:
        """With its argument's name only if an earlier model has the path too."""
        if not (path := grouping(leaf.model_path)):
            return leaf.name
        name = leaf.name.removesuffix(leaf.model_path) + path
        return path if spans[name][0] == spans[path][0] else name

    for grouping in (block, module, str):
        paths = [group_of(leaf, grouping) for leaf in leaves]
        starts = dict(sorted({spans[path][0]: path for path in paths}.items()))
        if len(starts) >= count:
            bounds = [0, *list(starts)[1:], len(forward.ops)]
            costs = [sum(forward.costs[start:end]) for start, end in itertools.pairwise(bounds)]
            return {
                list(starts.values())[cut]: SplitPoint.BEGINNING for cut in _balanced(costs, count)
            }
    raise ShardingError(
        f"The step uses weights in only {len(starts)} places, too few for {count} chunks: a stage "
        "would be empty. Use fewer stages or chunks. A loop, a branch or an indexed array counts "
        "as one place: only a scan that takes stacked weights as they are stored can be cut."
    )


def positions(forward: Forward, split: Split, stages: int, chunks: int) -> list[int]:
    """The position of each chunk's first operation, the first chunk's aside."""
    spans = forward.spans()
    cuts: list[tuple[str, int]] = []
    for pattern, point in split.items():
        matched = {span: path for path, span in reversed(spans.items()) if names(pattern, path)}
        if not matched:
            raise _unknown(pattern, spans)
        cuts += [(path, span[point is SplitPoint.END]) for span, path in sorted(matched.items())]
    if len(cuts) + 1 != stages * chunks:
        raise wrong_number_of_cuts(len(cuts), stages, chunks)
    bounds = [("the start", 0), *cuts, ("the end", len(forward.ops))]
    for (earlier, start), (later, end) in itertools.pairwise(bounds):
        if end < start:
            raise ShardingError(
                f"Pipeline's split is out of order: {later!r} is listed after {earlier!r} but "
                "runs before it. List the cuts in order of execution."
            )
    for (earlier, start), (later, end) in itertools.pairwise(bounds):
        if start == end:
            raise ShardingError(
                f"Pipeline's split leaves an empty stage between {earlier!r} and {later!r}. Move "
                "or remove one of the cuts."
            )
    return [position for _, position in cuts]
