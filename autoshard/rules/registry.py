"""The table from operation names to rules."""

from collections.abc import Callable, Hashable

from autoshard.ir.graph import Op
from autoshard.rules.rule import Rule, over_leading

RuleMaker = Callable[[Op], Rule]

MAKERS: dict[str, RuleMaker] = {}


def rule_for(*names: str) -> Callable[[RuleMaker], RuleMaker]:
    """Registers the decorated function for these operations."""

    def register(maker: RuleMaker) -> RuleMaker:
        MAKERS.update(dict.fromkeys(names, maker))
        return maker

    return register


def falling_back(op: Op, reason: str) -> Rule:
    return over_leading(op, 0, fallback=reason, is_opaque=True)


def find_rule(op: Op) -> Rule:
    """The operation's rule; without one, it runs on whole operands."""
    maker = MAKERS.get(op.name)
    if maker is None:
        return falling_back(op, f"{op.name} has no rule; use register_rule or local_map")
    return maker(op)


class RuleCache:
    """Repeated layers repeat their operations, so most rules are looked up, not made."""

    def __init__(self) -> None:
        self._rules: dict[Hashable, Rule] = {}

    def __call__(self, op: Op) -> Rule:
        types = tuple([(value.shape, value.dtype) for value in (*op.inputs, *op.outputs)])
        key = op.name, len(op.inputs), types, tuple(op.params.items()), op.attributes
        try:
            return self._rules[key]
        except KeyError:
            return self._rules.setdefault(key, find_rule(op))
        except TypeError:  # A parameter is not hashable.
            return find_rule(op)
