"""Minimises a sum of charges over yes-or-no decisions, as an integer program for HiGHS."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

Decision = tuple[int, bool]
"""That the decision with this number goes this way."""

_NODE_LIMIT = 10_000
"""Bounds the search by steps and not by time, so that every process gets the same answer."""


def against(decision: Decision) -> Decision:
    return decision[0], not decision[1]


class Charges:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._alternatives: dict[tuple[Decision, ...], None] = {}
        self._items: dict[Hashable, tuple[float, set[tuple[Decision, ...]]]] = {}

    def decision(self, name: Hashable) -> Decision:
        """The decision of this name, taken as yes. Equal names stand for one decision."""
        return self._numbers.setdefault(name, len(self._numbers)), True

    def exactly_one(self, decisions: Sequence[Decision]) -> None:
        self._alternatives[tuple(decisions)] = None

    def charge(self, item: Hashable, cost: float, *causes: Decision) -> None:
        """`item` is needed if all `causes` hold. However many need it, it is paid for once."""
        if cost > 0:
            self._items.setdefault(item, (cost, set()))[1].add(tuple(sorted(set(causes))))

    def cheapest(self) -> set[Decision]:
        # Importing SciPy's solvers takes longer than planning a small step.
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import coo_array

        # Repeated layers have the same causes, so the program does not grow with depth.
        merged: dict[tuple[tuple[Decision, ...], ...], float] = defaultdict(float)
        for cost, reasons in self._items.values():
            merged[tuple(sorted(reasons))] += cost
        count = len(self._numbers)
        rows = [({number: 1 for number, _ in group}, 1, 1) for group in self._alternatives]
        for item, conditions in enumerate(merged, count):
            for causes in conditions:
                terms: dict[int, int] = defaultdict(int, {item: -1})
                for number, holds in causes:
                    terms[number] += 1 if holds else -1
                rows.append((terms, -len(causes) - 1, sum(holds for _, holds in causes) - 1))
        entries = [(r, *term) for r, (terms, _, _) in enumerate(rows) for term in terms.items()]
        row, column, coefficient = np.array(entries, np.int32).T
        matrix = coo_array((coefficient, (row, column)), shape=(len(rows), count + len(merged)))
        solution = milp(
            [0.0] * count + list(merged.values()),
            integrality=[1] * count + [0] * len(merged),
            bounds=Bounds(0, 1),
            constraints=LinearConstraint(matrix, [r[1] for r in rows], [r[2] for r in rows]),
            options={"mip_rel_gap": 0, "node_limit": _NODE_LIMIT},
        )
        return {(number, bool(solution.x[number] > 0.5)) for number in range(count)}
