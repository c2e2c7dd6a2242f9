"""What `initialize` asks of JAX. Nothing here reaches jax.distributed itself."""

import os
from unittest import mock

import jax
import pytest

import autoshard as ash
from autoshard import compat
from autoshard.multihost import cluster

REMOTE = {"coordinator_address": "node1.invalid:1234", "num_processes": 2, "process_id": 1}
SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "node[1-2]"}


@pytest.fixture(autouse=True)
def join(monkeypatch):
    join = mock.create_autospec(jax.distributed.initialize)
    monkeypatch.setattr(jax.distributed, "initialize", join)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: join.called)
    monkeypatch.setattr(compat, "bind_cpu_collectives", mock.Mock())
    monkeypatch.setattr(cluster, "_joined_with", {})
    with mock.patch.dict(os.environ, clear=True):
        yield join


@pytest.mark.parametrize(
    ("environment", "settings"),
    [
        ({}, {}),
        ({}, {"num_processes": 1, "process_id": 0}),
        ({}, {"heartbeat_timeout_seconds": 10}),
        (SLURM | {"SLURM_NTASKS": "1"}, {}),
        (SLURM | {"SLURM_NTASKS": "2"}, {"cluster_detection_method": "deactivate"}),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2"}, {}),
        ({"OMPI_COMM_WORLD_SIZE": "1"}, {}),
        ({"KUBERNETES_SERVICE_HOST": "api.invalid"}, {}),
        ({"TPU_ML_PLATFORM": "JAX", "TPU_WORKER_HOSTNAMES": "localhost"}, {}),
        ({"TPU_ML_PLATFORM": "JAX", "TPU_SKIP_MDS_QUERY": "1"}, {}),
    ],
)
def test_one_process_asks_nobody(join, environment, settings):
    os.environ.update(environment)
    ash.initialize(**settings)
    assert not join.called
    assert dict(os.environ) == environment | {
        name: value for name, value in os.environ.items() if name.startswith("PYTEST")
    }


@pytest.mark.parametrize(
    "environment",
    [
        SLURM | {"SLURM_NTASKS": "2"},
        {"OMPI_COMM_WORLD_SIZE": "4"},
        {"PMI_SIZE": "4"},
        {"KUBERNETES_SERVICE_HOST": "api.invalid", "JOB_COMPLETION_INDEX": "0"},
        {"TPU_WORKER_HOSTNAMES": "a.invalid,b.invalid"},
        {"TPU_WORKER_HOSTNAMES": "a.invalid", "MEGASCALE_COORDINATOR_ADDRESS": "a.invalid"},
        {"TPU_ML_PLATFORM": "JAX"},
    ],
)
def test_a_cluster_is_left_to_jaxs_detection(join, environment):
    os.environ.update(environment)
    ash.initialize()
    join.assert_called_once_with()
    assert int(os.environ["PJRT_NPROC"]) >= 32
    assert not compat.bind_cpu_collectives.called


def test_a_local_job_stays_on_loopback_with_detection_off(join):
    local = REMOTE | {"coordinator_address": "localhost:1234"}
    ash.initialize(**local)
    join.assert_called_once_with(
        **local, coordinator_bind_address="localhost:1234", cluster_detection_method="deactivate"
    )
    compat.bind_cpu_collectives.assert_called_once_with("127.0.0.1")


def test_it_may_be_repeated_but_not_changed(join):
    ash.initialize(**REMOTE, heartbeat_timeout_seconds=10)
    ash.initialize(**REMOTE, heartbeat_timeout_seconds=10)
    ash.initialize()
    join.assert_called_once_with(**REMOTE, heartbeat_timeout_seconds=10)
    with pytest.raises(ash.ShardingError, match=r"process_id=0, but .* already joined"):
        ash.initialize(**REMOTE | {"process_id": 0})


def test_a_wrong_keyword_is_refused_in_one_process_too():
    with pytest.raises(ash.ShardingError, match="Did you mean 'num_processes'"):
        ash.initialize(num_process=2)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("coordinator_address should be defined."), "Pass coordinator_address"),
        (RuntimeError("initialize() must be called before any JAX calls"), "came too late"),
    ],
)
def test_jaxs_refusals_get_a_remedy(join, error, message):
    join.side_effect = error
    with pytest.raises(ash.ShardingError, match=message):
        ash.initialize(num_processes=2)
