"""A strategy from outside the package. Importing this file registers it."""

from dataclasses import dataclass

from autoshard.passes.handlers import Handler, handles
from autoshard.strategies import AxisStrategy


@dataclass(frozen=True)
class SplitColumns(AxisStrategy):
    """Splits every weight on its last dimension."""


@handles(SplitColumns)
class SplitColumnsHandler(Handler[SplitColumns]):
    is_single = True

    def annotate(self, annotations):
        for index in annotations.inputs.weights:
            last = len(annotations.values[index].shape) - 1
            annotations.split(index, last, self.axes, "SplitColumns")
