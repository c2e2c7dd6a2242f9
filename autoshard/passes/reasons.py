"""Why a value changes its placement, in words for the plan."""

from dataclasses import dataclass

from autoshard.ir.collectives import Move
from autoshard.ir.graph import Op, Value
from autoshard.ir.placement import Axes, Placement
from autoshard.ir.printer import format_type
from autoshard.rules.rule import Rule

_REDUCTIONS = (Move.ALL_REDUCE, Move.REDUCE_SCATTER)


@dataclass(frozen=True, eq=False, slots=True)
class Change:
    """One hop of `value`, from `producer`, on its way to operand `index` of `user`.

    An input has no producer, and a result of the step no user.
    """

    value: Value
    producer: Op | None
    user: Op | None
    index: int
    before: Placement
    after: Placement
    user_rule: Rule | None

    def blamed(self, move: str) -> Op | None:
        """A reduction belongs to what left it due, and any other move to what needs it."""
        if move in _REDUCTIONS:
            return self.producer or self.user
        return self.user or self.producer

    def explain(self, move: str, axes: Axes) -> str:
        array = format_type(self.value)
        if move in _REDUCTIONS:
            maker = self.producer.name if self.producer else "the loop"
            return f"completes the partial {self.before.reduction} {array} from {maker}"
        change = f"{array} from {self.before} to {self.after}"
        if self.user is None:
            return f"returns {change}"
        if self.user.name == "constraint":
            return f"{self.user.params['constraint'].label} takes {change}"
        return f"{self.user.name} needs {change}{self._obstacle(axes)}"

    def _obstacle(self, axes: Axes) -> str:
        rule = self.user_rule
        dim = next((d for d, held in enumerate(self.before.dims) if axes[0] in held), None)
        if rule is None or dim is None:
            return ""
        if rule.fallback:
            return f": {rule.fallback}"
        factors = rule.operands[self.index][dim]
        if not factors:
            return f": it works across dimension {dim}"
        if (major := rule.sizes[factors[0]]) < self.value.shape[dim]:
            return f": dimension {dim} is {major} groups, which {'*'.join(axes)} does not divide"
        return f": {'*'.join(axes)} splits other work there"
