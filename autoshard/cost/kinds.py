"""What the arrays of a step are, for the breakdown of its memory."""

import enum

from autoshard.ir.graph import Value


class ArrayKind(enum.IntEnum):
    """In the order of `Memory`'s fields."""

    PARAMETER = 0
    GRADIENT = 1
    OPTIMIZER = 2
    ACTIVATION = 3
    GATHERED = 4


ArrayKinds = dict[Value, ArrayKind]
"""Values that it lacks are activations."""
