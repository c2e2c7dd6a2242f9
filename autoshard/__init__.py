"""Write the step for one device; autoshard runs it on a mesh and shows what it costs."""

from autoshard.errors import ShardingError
from autoshard.mesh import make_mesh, simulate
from autoshard.strategies import DataParallel, Place, Replicate, Shard, TensorParallel

__all__ = ["DataParallel", "Place", "Replicate", "Shard", "ShardingError", "TensorParallel", "make_mesh", "simulate"]
