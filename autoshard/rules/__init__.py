"""How each operation may be split. Importing a family's module registers its rules."""

from autoshard.rules import (  # noqa: F401
    attention,
    callbacks,
    contraction,
    custom,
    elementwise,
    forms,
    gather_scatter,
    generators,
    linalg,
    manual,
    ragged,
    reduction,
    shape,
    window,
)
from autoshard.rules.registry import RuleCache

__all__ = ["RuleCache"]
