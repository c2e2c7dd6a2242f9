"""Joining the processes of a job, through jax.distributed."""

import inspect
import os
from typing import Any

import jax

from autoshard import compat
from autoshard.errors import ShardingError, did_you_mean

LOOPBACK = "127.0.0.1"

# XLA:CPU has a thread for each core, and deadlocks when all of them wait in collectives.
MIN_CPU_THREADS = 32

_joined_with: dict[str, Any] = {}


def initialize(
    *,
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    **options: Any,
) -> None:
    """Joins the other processes of this job, if there are any. Call it before JAX starts.

    It needs no arguments in one process, under `autoshard launch`, or on Slurm, MPI, Kubernetes
    and Cloud TPU. Calling it again with the same settings, or with none, does nothing.

    Args:
        coordinator_address: The `host:port` at which the others reach process 0.
        num_processes: How many processes the job has.
        process_id: Which of them this is, from 0.
        options: Any other keyword of `jax.distributed.initialize`.
    """
    _check_names(options)
    options.update(
        coordinator_address=coordinator_address, num_processes=num_processes, process_id=process_id
    )
    given = {name: value for name, value in options.items() if value is not None}
    if jax.distributed.is_initialized():
        _check_unchanged(given)
        return
    settings = _launcher_settings() | given
    if _is_alone(settings):
        return
    is_local = _is_loopback(settings.get("coordinator_address", ""))
    if is_local:
        settings.setdefault("coordinator_bind_address", settings["coordinator_address"])
        if {"num_processes", "process_id"} <= settings.keys():
            settings.setdefault("cluster_detection_method", "deactivate")
    os.environ.setdefault("PJRT_NPROC", str(max(MIN_CPU_THREADS, os.cpu_count() or 1)))
    try:
        jax.distributed.initialize(**settings)
    except (ValueError, TypeError, IndexError) as error:
        raise ShardingError(
            f"Cannot join the job's other processes, given {given or 'no settings'}: {error} Pass "
            "coordinator_address='host:port', num_processes and process_id; or, under an MPI that "
            "JAX does not detect, cluster_detection_method='mpi4py'."
        ) from error
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise
        raise ShardingError(
            "initialize() came too late: JAX has already started in this process alone. Call it "
            "before creating any array or mesh, or asking for devices."
        ) from error
    _joined_with.update(settings)
    if is_local:
        compat.bind_cpu_collectives(LOOPBACK)


def _check_names(options: dict[str, Any]) -> None:
    known = inspect.signature(jax.distributed.initialize).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return
    for name in options.keys() - known.keys():
        raise ShardingError(
            f"initialize takes the keywords of jax.distributed.initialize, and {name!r} is not "
            f"one.{did_you_mean(name, known)}"
        )


def _check_unchanged(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if _joined_with and _joined_with.get(name) != value:
            raise ShardingError(
                f"initialize got {name}={value!r}, but this process has already joined a job with "
                f"{_joined_with}. Its settings cannot change; restart the process."
            )


def launched_process_count() -> int:
    """How many processes `autoshard launch` started, or 1. Asking JAX would start it."""
    return _launcher_settings().get("num_processes", 1)


def _launcher_settings() -> dict[str, Any]:
    if "AUTOSHARD_PROCESS_ID" not in os.environ:
        return {}
    return {
        "coordinator_address": os.environ["JAX_COORDINATOR_ADDRESS"],
        "num_processes": int(os.environ["AUTOSHARD_NUM_PROCESSES"]),
        "process_id": int(os.environ["AUTOSHARD_PROCESS_ID"]),
    }


def _is_loopback(address: object) -> bool:
    return str(address).rpartition(":")[0].lower() in (LOOPBACK, "localhost", "[::1]")


def _is_alone(settings: dict[str, Any]) -> bool:
    if "num_processes" in settings:
        return settings["num_processes"] == 1 and settings.get("process_id", 0) == 0
    if "coordinator_address" in settings or "process_id" in settings:
        return False
    if method := settings.get("cluster_detection_method"):
        return method == "deactivate"
    return not _may_have_peers()


def _may_have_peers() -> bool:
    """Whether to let JAX look for a cluster, which may ask a cloud's metadata service."""
    env = os.environ
    # Without a step's node list this is a batch script's own process, not one that srun started.
    if "SLURM_STEP_NODELIST" in env and env.get("SLURM_NTASKS", "1") != "1":
        return True
    if any(env.get(size, "1") != "1" for size in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")):
        return True
    if "KUBERNETES_SERVICE_HOST" in env and "JOB_COMPLETION_INDEX" in env:
        return True
    if "MEGASCALE_COORDINATOR_ADDRESS" in env or "TPU_PROCESS_ADDRESSES_PATH" in env:
        return True
    if hosts := env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES"):
        return "," in hosts
    # JAX sets the first on a TPU VM, where only the metadata service knows of other hosts.
    return "TPU_ML_PLATFORM" in env and "TPU_SKIP_MDS_QUERY" not in env
