"""A schedule from outside the package. Importing this file registers it."""

from autoshard.ir.schedules import GPipe


class Zigzag(GPipe):
    """GPipe whose chunks go up the stages and then down again, so the ends share a stage."""

    name, chunks = "zigzag", 2

    def stage_of(self, chunk, stages):
        lap, position = divmod(chunk, stages)
        return stages - 1 - position if lap % 2 else position
