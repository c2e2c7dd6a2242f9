"""The costliest things in a plan that the user could avoid."""

from collections.abc import Iterable
from dataclasses import dataclass

LEAST_SHARE = 0.05
"""Advice that saves less of the peak or the time is left out. It is a guess."""


@dataclass(frozen=True)
class Advice:
    """Something avoidable, and how to avoid it.

    Attributes:
        kind: "replicated", "fallback", "donation", "activations", "idle-axis", "unbalanced",
            "bubble", "gather", "repeated" or "padding".
        saves: "memory" or "time".
        share: Roughly the part of the peak memory or of the step's time that is at stake.
    """

    kind: str
    problem: str
    remedy: str
    saves: str
    share: float


def ranked(found: Iterable[Advice], fits: bool) -> tuple[Advice, ...]:
    """Sorts advice.

    Costliest first; but if the step does not fit, what saves memory comes before all else.
    """
    return tuple(sorted(found, key=lambda a: (not fits and a.saves != "memory", -a.share)))
