"""Write the step for one device; autoshard runs it on a mesh and shows what it costs."""

from autoshard.api import ParallelStep, parallelize
from autoshard.capture.primitives import local_map, reshard
from autoshard.config import load_config
from autoshard.errors import CouplingError, ShardingError
from autoshard.mesh import make_mesh, simulate
from autoshard.planner.hardware import Hardware
from autoshard.planner.virtual import virtual_devices
from autoshard.report.plan import Plan
from autoshard.rules.custom import register_rule
from autoshard.runtime.cluster import initialize
from autoshard.strategies import (
    FSDP,
    DataParallel,
    Microbatch,
    Pipeline,
    Place,
    Replicate,
    Shard,
    SplitPoint,
    TensorParallel,
)

__all__ = [
    "FSDP",
    "CouplingError",
    "DataParallel",
    "Hardware",
    "Microbatch",
    "ParallelStep",
    "Pipeline",
    "Place",
    "Plan",
    "Replicate",
    "Shard",
    "ShardingError",
    "SplitPoint",
    "TensorParallel",
    "initialize",
    "load_config",
    "local_map",
    "make_mesh",
    "parallelize",
    "register_rule",
    "reshard",
    "simulate",
    "virtual_devices",
]
