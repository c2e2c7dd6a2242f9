"""Plans the most promising candidates in full, and corrects the sketches by what it learns."""

import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np

from autoshard.cost.memory import Memory
from autoshard.errors import CouplingError, ShardingError
from autoshard.search.choice import Choice
from autoshard.search.sketch import Sketch

# All of these are guesses. benchmarks.search measures the winners that they lead to.
_DOUBT = 1.1
"""How far a sketch may be from the best time, or from the limit, and still be worth a plan."""
_CAUTION = 0.95
"""Each plan that doesn't fit lowers the aim by this, or near misses would use up the budget."""
_LEAST_TRIES = 4
_MOST_REFUSALS = 24
_DOUBLING_DISTANCE, _OPTION_DISTANCE = 1 / 8, 1 / 2
"""Between candidates that differ so, where a mechanism that only one of them uses counts 1."""
_HALF_TRUST_DISTANCE = 2
"""At this distance from the nearest plan, half of that plan's correction of time applies."""


@dataclass(frozen=True)
class Trial:
    """A candidate's full estimate. `product` is its programs, if the caller keeps them."""

    choice: Choice
    seconds: float
    memory: Memory
    product: Any = None


Attempt = Callable[[Choice], Trial]


def _features(choice: Choice) -> list[float]:
    """A candidate's coordinates. Candidates that are close are likely to be misjudged alike."""
    groups = choice.pipeline, choice.tensor, choice.context, choice.experts, choice.sharded
    counts = [*map(choice.devices, groups), choice.microbatches, choice.chunks]
    options = choice.stage > 1, choice.stage > 2, choice.reshards, choice.sequence
    doublings = [_DOUBLING_DISTANCE * (count.bit_length() - 1) for count in counts]
    return [*(n > 1 for n in counts), *doublings, *(_OPTION_DISTANCE * on for on in options)]


def _origin(error: ShardingError) -> list[tuple[CodeType, int]]:
    """Which check refused a candidate: the statement that raised, and the calls that led there."""
    return [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]


def _cuts(choice: Choice) -> list[int]:
    """Into how many parts each mechanism cuts the model."""
    chunks = choice.devices(choice.pipeline) * choice.chunks
    return [chunks, *map(choice.devices, (choice.tensor, choice.context, choice.experts))]


class Trials:
    """Chooses which candidates to plan, from their sketches and the plans so far.

    No choice depends on a clock, so every process of a job makes the same ones.
    """

    def __init__(self, sketches: dict[Choice, Sketch], attempt: Attempt, limit: int) -> None:
        self._choices, self._attempt, self._limit = list(sketches), attempt, limit
        # In single precision, so that no tie depends on how a CPU rounds a sum.
        self._sketched = np.array(list(sketches.values()), np.float32).astype(float) + 1e-12
        self._features = np.array([_features(choice) for choice in self._choices])
        self._is_open = np.ones(len(self._choices), bool)
        self._done: dict[int, Trial] = {}
        self._refusals: list[tuple[Choice, ShardingError]] = []

    @property
    def fitting(self) -> list[Trial]:
        """The plans within the limit, fastest first."""
        found = (trial for trial in self._done.values() if trial.memory.total <= self._limit)
        return sorted(found, key=lambda trial: trial.seconds)

    @property
    def planned(self) -> list[Trial]:
        return list(self._done.values())

    def _corrected(self, known: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each candidate's seconds and bytes, scaled by the error of the nearest `known` plan.

        Far from any plan, time keeps to its sketch, which spreads the search.
        """
        seconds, sizes = self._sketched.T
        if not (tried := list(known)):
            return seconds, sizes
        apart = np.stack([abs(self._features - self._features[i]).sum(1) for i in tried], axis=1)
        real = np.array([(self._done[i].seconds, self._done[i].memory.total) for i in tried])
        ratios = (real / self._sketched[tried])[apart.argmin(axis=1)]
        trust = 1 / (1 + apart.min(axis=1) / _HALF_TRUST_DISTANCE)
        return seconds * (1 + (ratios[:, 0] - 1) * trust), sizes * ratios[:, 1]

    def _try(self, index: int) -> bool:
        """Plans a candidate, and returns whether it has a plan."""
        if index not in self._done:
            try:
                self._done[index] = self._attempt(self._choices[index])
            except ShardingError as error:
                self._refuse(self._choices[index], error)
        return index in self._done

    def _refuse(self, choice: Choice, error: ShardingError) -> None:
        """Closes `choice`, and the candidates that would probably be refused for the same cause.

        Once one check has refused several, the cause is the mechanisms that they share. It may
        also be their size, so a candidate that cuts the model less than they all do stays open.
        """
        self._refusals.append((choice, error))
        alike = [other for other, old in self._refusals if _origin(old) == _origin(error)]
        shared = choice.traits.intersection(*(other.traits for other in alike))
        fewest = np.min([_cuts(other) for other in alike], axis=0)
        roles, traits = choice.roles._replace(sharded=()), choice.traits
        for index, other in enumerate(self._choices):
            if isinstance(error, CouplingError) and choice.microbatches > 1:
                has_cause = other.microbatches > 1
            else:
                is_like = len(alike) > 1 and shared <= other.traits
                has_cause = is_like and all(fewest <= _cuts(other))
            if has_cause or (other.traits == traits and other.roles._replace(sharded=()) == roles):
                self._is_open[index] = False
        if len(self._refusals) >= _MOST_REFUSALS:
            self._is_open &= [not choice.traits for choice in self._choices]

    def _untried(self, known: Collection[int]) -> np.ndarray:
        untried = self._is_open.copy()
        untried[list(known)] = False
        return untried

    def _outdone(self) -> list[int]:
        """The candidates that only add micro-batches to a plan that fits and has no pipeline."""
        return [
            index
            for choice in (trial.choice for trial in self.fitting if not trial.choice.pipeline)
            for index, other in enumerate(self._choices)
            if other.microbatches > choice.microbatches
            and other.shape == choice.shape
            and other._replace(microbatches=choice.microbatches) == choice
        ]

    def seek_fastest(self, budget: int) -> None:
        """Plans the best sketches, up to `budget` of them, and more while none fits."""
        while len(self._done) < (budget if self.fitting else budget + _LEAST_TRIES):
            seconds, sizes = self._corrected(self._done)
            may_gamble = self.fitting and budget - len(self._done) > 1
            aim = self._limit * _DOUBT if may_gamble else self._limit
            hopeful = self._untried(self._done) & (sizes <= aim)
            if self.fitting:
                hopeful &= seconds < self.fitting[0].seconds * _DOUBT
                hopeful[self._outdone()] = False
            elif (safer := hopeful & (sizes <= self._limit * _CAUTION ** len(self._done))).any():
                hopeful = safer
            if not hopeful.any():
                break
            self._try(int(np.where(hopeful, seconds, np.inf).argmin()))
        if not self.fitting:
            self._seek_leanest(max(budget, _LEAST_TRIES))
        if not self._done:
            raise self._refusals[0][1] from None

    def _seek_leanest(self, budget: int) -> None:
        """Plans the smallest sketches. It ignores the limit, so the least that it finds will do."""
        known: list[int] = []
        while len(known) < budget and (untried := self._untried(known)).any():
            _, sizes = self._corrected(known)
            if self._try(index := int(np.where(untried, sizes, np.inf).argmin())):
                known.append(index)

    def leanest(self) -> Trial:
        return min(self._done.values(), key=lambda trial: trial.memory.total)

    def seek_variety(self, budget: int) -> None:
        """Plans the best of each mix of roles, and then of each mesh."""

        def mix(choice: Choice) -> object:
            return choice.traits - {"microbatches", "sequence", "chunks", "sharded"}

        for key in (mix, lambda choice: choice.shape):
            while len(self._done) < budget:
                seen = {key(trial.choice) for trial in self.fitting}
                fresh = (i for i in self._hopeful() if key(self._choices[i]) not in seen)
                if (index := next(fresh, None)) is None:
                    break
                self._try(index)

    def _hopeful(self) -> Sequence[int]:
        """The open candidates that have no plan and may fit, fastest first."""
        seconds, sizes = self._corrected(self._done)
        hopeful = np.flatnonzero(self._untried(self._done) & (sizes <= self._limit))
        return hopeful[np.argsort(seconds[hopeful], kind="stable")].tolist()

    def only_sketched(self) -> dict[Choice, Sketch]:
        """The fastest candidate of each mesh that may fit but has no plan, fastest first."""
        seconds, sizes = self._corrected(self._done)
        seen, found = {trial.choice.shape for trial in self.fitting}, {}
        for index in self._hopeful():
            if (choice := self._choices[index]).shape not in seen:
                seen.add(choice.shape)
                found[choice] = Sketch(float(seconds[index]), float(sizes[index]))
        return found
