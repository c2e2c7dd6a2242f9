import enum
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jax
import pytest
from jax.sharding import PartitionSpec as P

import autoshard as ash
from autoshard.config import load_config
from autoshard.config.settings import LlamaSettings, TrainingSettings
from autoshard.hardware.chips import Hardware
from autoshard.hardware.virtual import virtual_devices
from autoshard.passes.handlers import HANDLERS, Handler
from autoshard.strategies import AxisStrategy, Strategy

ROOT = Path(__file__).parents[1]
MESH = "mesh: {dp: 2, tp: 4}\n"
JOB = """\
mesh:
  dp: 2
  tp: -1
lowering: jit
strategies:
  - DataParallel: dp
  - TensorParallel:
      axis: tp
      column: [blocks.*.mlp.gate, blocks.*.mlp.up]
      row: blocks.*.mlp.down
training:
  steps: 1000
  learning_rate: 0.001
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        file = tmp_path / "job.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(file)

    return write_and_load


def test_reads_the_mesh_the_strategies_and_the_settings(load):
    config = load(JOB)
    assert list(config.mesh.shape.items()) == [("dp", 2), ("tp", 4)]
    assert config.strategies == (
        ash.DataParallel("dp"),
        ash.TensorParallel(
            "tp", column=["blocks.*.mlp.gate", "blocks.*.mlp.up"], row=["blocks.*.mlp.down"]
        ),
    )
    assert config.lowering == "jit"
    assert config.training == TrainingSettings(steps=1000, learning_rate=0.001)


@pytest.mark.parametrize(
    "content",
    [
        JOB.replace("\n", "\r\n"),
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        "---\n" + JOB + "model:\n  # llama: {}\n",
        JOB.replace("0.001", "1e-3").replace("1000", "1e3"),
        JOB.replace("0.001", "'0.001'").replace("1000", "1_000"),
        JOB.replace("1000", "01000"),
        JOB.replace("mesh", "Mesh").replace("jit", "JIT").replace("learning_rate", "Learning-Rate"),
        JOB.replace("DataParallel", "data_parallel").replace("axis", "AXIS"),
        JOB.replace("- DataParallel: dp", "- DataParallel: {axis: dp}"),
        JOB.replace("  - ", "    "),
        JOB.replace("  steps: 1000", "  <<: {steps: 1000, learning_rate: 5}"),
    ],
    ids=range(12),
)
def test_other_ways_to_save_or_type_a_file_mean_the_same(load, content):
    assert load(content) == load(JOB)


def test_names_are_kept_as_typed(load):
    config = load("mesh: {no: 2, ON: 4}\nstrategies: [DataParallel: [no, ON]]")
    assert config.mesh.axis_names == ("no", "ON")
    assert config.strategies == (ash.DataParallel(("no", "ON")),)


def test_place_takes_partition_specs_and_placements_by_axis(load):
    config = load(
        MESH
        + """
strategies:
  - Place:
      placements:
        up.kernel: [null, tp]
        down.kernel: [[dp, tp]]
        norm: []
        embed: {tp: Shard(-1), dp: Replicate()}
      outputs:
        blocks.0: {dp: shard(0), tp: replicate}
"""
    )
    assert config.strategies == (
        ash.Place(
            {
                "up.kernel": P(None, "tp"),
                "down.kernel": P(("dp", "tp")),
                "norm": P(),
                "embed": {"tp": ash.Shard(-1), "dp": ash.Replicate()},
            },
            outputs={"blocks.0": {"dp": ash.Shard(0), "tp": ash.Replicate()}},
        ),
    )


def test_each_strategy_that_users_can_import_can_be_named(load):
    exported = {kind for kind in vars(ash).values() if isinstance(kind, type)}
    assert {kind for kind in exported if issubclass(kind, Strategy)} <= set(HANDLERS)
    config = load(
        MESH + "strategies: [TensorParallel: tp, TensorParallel: {axis: tp, sequence: yes}, "
        "ContextParallel: {axis: dp, dim: 2}, ExpertParallel: {axis: dp, experts: '**.experts'}]"
    )
    assert config.strategies == (
        ash.TensorParallel("tp"),
        ash.TensorParallel("tp", sequence=True),
        ash.ContextParallel("dp", dim=2),
        ash.ExpertParallel("dp", "**.experts"),
    )


def test_a_new_strategy_needs_only_its_line_in_the_table(load, monkeypatch):
    class Side(enum.Enum):
        BEFORE = 0
        AFTER = 1

    @dataclass(frozen=True)
    class Cut(AxisStrategy):
        at: Mapping[str, Side] | str | None = None
        order: Literal["gpipe", "zero-bubble"] = "gpipe"
        fuse: Literal["auto"] | bool | int = "auto"

    monkeypatch.setitem(HANDLERS, Cut, Handler)
    config = load(
        MESH + "strategies: [Cut: {axis: dp, at: {a.1: after}, order: Zero-Bubble, fuse: 4096}]"
    )
    assert config.strategies == (Cut("dp", {"a.1": Side.AFTER}, "zero-bubble", 4096),)


def test_model_settings(load):
    assert load(MESH + "model: {llama: {layers: 3}}").model.llama == LlamaSettings(layers=3)
    arguments = "{rate: 1e-1, sizes: [1, 2], Name: '7', bias: false}"
    model = load(MESH + f"model: {{factory: 'a:b', arguments: {arguments}}}").model
    assert model.arguments == {"rate": 0.1, "sizes": [1, 2], "Name": "7", "bias": False}


@pytest.mark.parametrize(
    "hardware", ["h100", "{chip: H100, count: 8}", "{Chip: NVIDIA H100, Memory: 80 gb}"]
)
def test_hardware_gives_virtual_devices(load, hardware):
    devices = load(f"{MESH}hardware: {hardware}").mesh.devices
    assert list(devices.flat) == virtual_devices("h100", 8)


def test_hardware_takes_figures_as_people_write_them(load):
    config = load(
        "mesh: {dp: -1, tp: 4}\nhardware: {chip: mine, count: 32, memory: 24 GiB, node_size: 4, "
        "flops: 1.5 PFLOP/s, memory_bandwidth: 2TB/s, link_bandwidth: 3e11, "
        "network_bandwidth: 25 GBps}"
    )
    assert config.mesh.shape == {"dp": 8, "tp": 4}
    assert config.mesh.devices.flat[0].hardware == Hardware(
        "mine",
        memory_bytes=24 * 2**30,
        flops=1.5e15,
        memory_bandwidth=2e12,
        link_bandwidth=3e11,
        network_bandwidth=25e9,
        node_size=4,
    )


def test_a_job_for_other_hardware_runs_here_only_if_simulated(load):
    job = "mesh: {dp: -1}\nhardware: {chip: h100, count: 4}\n"
    with pytest.raises(ash.ShardingError, match=r"4 h100.*finds 8 cpu.*`simulate: 4`"):
        load(job).on_this_machine()
    mesh = load(job + "simulate: 8").on_this_machine().mesh
    assert list(mesh.devices.flat) == jax.devices()[:4]


def test_a_token_cannot_have_more_experts_than_there_are():
    with pytest.raises(ash.ShardingError, match=r"experts_per_token \(2\) is more than experts"):
        LlamaSettings(experts=1)


def test_paths_start_from_the_configs_folder(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/a.yaml").write_text(MESH + "data: {text: texts/b.txt}")
    monkeypatch.chdir(tmp_path)
    assert load_config("jobs/a.yaml").data.text == tmp_path / "jobs/texts/b.txt"


def aliases(holder):
    """Nine lines, each of which stands for the one before nine times."""
    lines = (
        f"    a{i + 1}: &a{i + 1} {holder.format(', '.join([f'*a{i}'] * 9))}\n" for i in range(9)
    )
    return "model:\n  factory: a\n  arguments:\n    a0: &a0 {b: 1}\n" + "".join(lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("- dp", "expected a mapping with keys among mesh, strategies"),
        ("simulate: 8", "'mesh' is missing"),
        ("mesh: {}", "no axes"),
        ("mesh: [2, 4]", "mesh: expected a mapping"),
        ("mesh: {dp: 0}", "mesh.dp: must be 1 or more"),
        ("mesh: {dp: true}", "expected a whole number"),
        ("mesh: {dp:2}", "mesh.dp:2: expected a whole number.*found nothing"),
        ("mesh:\n  dp: 2\n  dp: 4", "line 3, mesh.dp: duplicate key, first given on line 2"),
        (MESH + "MESH: {dp: 8}", "line 2, MESH: duplicate key"),
        (MESH + "stratgies: []", "line 2, stratgies: unknown key.*Did you mean 'strategies'"),
        (MESH + "training: {learnig_rate: 1}", "Did you mean 'learning_rate'"),
        (MESH + "training:\n  steps: 2.5", "line 3, training.steps: expected a whole number"),
        (MESH + "training: {steps: 1.000}", "expected a whole number"),
        (MESH + "training: {steps: 1e999999}", "expected a whole number"),
        (MESH + "training: {steps: nan}", "expected a whole number"),
        (MESH + "training: {steps: -1}", "must be more than 0, but is -1"),
        (MESH + "training: {clip_norm: 0}", "must be more than 0"),
        (MESH + "training:\n  learning_rate: 0,001", "expected a number.*'0,001'"),
        (MESH + "training: {learning_rate: inf}", "expected a number"),
        (MESH + "simulate: 100000", "number of devices from 1 to"),
        (MESH + "strict: maybe", "true or false"),
        (MESH + "lowering: shardmop", "unknown value.*Did you mean 'shard_map'"),
        (MESH + "strategies: [DataParallel]", "as in `- DataParallel: dp`"),
        (MESH + "strategies: [DataParalel: dp]", "unknown strategy.*Did you mean 'DataParallel'"),
        (MESH + "strategies: [DataParallel: {}]", "'axis' is missing"),
        (MESH + "strategies: [DataParallel: data]", "unknown mesh axis 'data'.*one of dp, tp"),
        (MESH + "strategies: [TensorParallel: {axis: tp, colum: a}]", "Did you mean 'column'"),
        (MESH + "strategies: [DataParallel: [dp, dp]]", "line 2.*distinct mesh axes"),
        (MESH + "strategies: [Place: {placements: {a: [[dp, mp]]}}]", "unknown mesh axis 'mp'"),
        (MESH + "strategies: [Place: {outputs: {a: {mp: Shard(0)}}}]", "unknown mesh axis 'mp'"),
        (MESH + "strategies: [Place: {placements: {a: {tp: 0}}}]", r"Shard\(dim\).*Replicate"),
        (MESH + "strategies: [Place: {placements: {a: tp}}]", r"as in \[null, tp\]"),
        (MESH + "model: {llama: {}, pretrained: a/b}", "Keep only one"),
        (MESH + "model: {factory: a, remat: full}", "remat is for the reference Llama"),
        (MESH + "model: {attention: cudnn}", "compute_dtype: bfloat16"),
        (MESH + "hardware: h1000", "line 2, hardware.*Did you mean 'h100'.*tpu-v5p"),
        (MESH + "hardware: {memory: 80GB}", "name a chip.*flops, memory_bandwidth"),
        (MESH + "hardware: {chip: h100, memory: lots}", "hardware.memory: expected a size"),
        (MESH + "hardware: {chip: h100, network_bandwidth: 400Gb/s}", "not bits"),
        (MESH + "hardware: {chip: h100, count: 4}", "line 2.*count is 4.*needs 8"),
        (MESH + "hardware: {chip: tpu-v5p, count: 24}", "line 2.*no topology of 24.*32"),
        (MESH + "hardware: {chip: h100, count: 1e12}", "count from 1 to"),
        ("mesh: {dp: -1}\nhardware: h100", "Add their `count`"),
        (MESH + "model: {arguments: {dim: 2}}", "Add `factory`"),
        (MESH + "model: {llama: {dim: 100}}", r"dim \(100\) does not divide by heads"),
        (MESH + "model: {llama: {kv_heads: 3}}", "multiple of kv_heads"),
        (MESH + "model: {factory: a, arguments: &x {b: *x}}", "nests without end"),
        (MESH + "model: {factory: a, arguments: {b: !!python/name:len c}}", "cannot read 'c'"),
        (MESH + "model: {factory: a, arguments: {b: !!bool maybe}}", "cannot read 'maybe'"),
        (MESH + "model: {factory: a, arguments: {b: !!timestamp x}}", "cannot read 'x'"),
        (MESH + "model: {factory: a, arguments: {b: !!int ''}}", "cannot read ''"),
        pytest.param(MESH + aliases("[{}]"), "more than 100,000 values", id="aliased lists"),
        pytest.param(MESH + aliases("{{<<: [{}]}}"), "more than 100,000 values", id="merges"),
        pytest.param(MESH + "strict: " + "[" * 5000, "line 2.*over 64 deep", id="deep"),
        pytest.param(MESH + "#" * 300_000, "limit of 256 KiB", id="long"),
        (MESH + "training:\n\tsteps: 1", "line 3, column 1: invalid YAML.*spaces"),
        (MESH + "training: {steps: 1\nstrict: true", "line 3.*invalid YAML.*from line 2"),
        (MESH + "strategies:\n- TensorParallel: {row: **.down}", "line 3.*quotes around a pattern"),
        ("simulate:\xa08\n" + MESH, "no-break spaces"),
        (MESH + "training:\n\xa0\xa0steps: 1", "line 3.*no-break spaces"),
        (MESH.encode() + "# café".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_bad_input_gets_its_place_and_cause(load, content, message):
    with pytest.raises(ash.ShardingError, match=message) as caught:
        load(content)
    assert "job.yaml" in str(caught.value)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(ash.ShardingError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")
    with pytest.raises(ash.ShardingError, match="Give the path of a YAML file"):
        load_config(tmp_path)


def test_too_few_devices_are_reported_when_the_mesh_is_read(load):
    config = load("mesh: {dp: 64}")
    with pytest.raises(ash.ShardingError, match=r"needs 64 devices.*`simulate`"):
        _ = config.mesh


def test_simulate_takes_its_count_from_the_devices_of_a_running_process(load):
    assert load("simulate: 6\nmesh: {dp: -1, tp: 3}").mesh.shape == {"dp": 2, "tp": 3}


def test_a_fresh_process_starts_jax_only_for_the_mesh():
    script = (
        "import jax\n"
        "from autoshard.config import load_config\n"
        "load_config('configs/demo.yaml')\n"
        "print(load_config('configs/smollm2-135m.yaml').mesh.size, jax.device_count())"
    )
    environment = {
        k: v for k, v in os.environ.items() if k not in ("JAX_NUM_CPU_DEVICES", "XLA_FLAGS")
    }
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment)
    assert output.split() == [b"6", b"6"]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("demo", {"pp": 2, "dp": 2, "tp": 2}),
        ("tensor-parallel", {"dp": 2, "tp": 4}),
        ("fsdp", {"dp": 8}),
        ("data-parallel", {"dp": 8}),
        ("long-context", {"dp": 2, "cp": 2, "tp": 2}),
        ("smollm2-135m", {"dp": 2, "tp": 3}),
        ("experts", {"dp": 2, "ep": 4}),
        ("llama3-8b-h100", {"dp": 8}),
        ("mixtral-8x7b-h100", {"dp": 8, "ep": 8}),
        ("llama3-70b-v5p", {"dp": 64, "tp": 4}),
        ("llama3-405b-h100", {"pp": 16, "dp": 8, "tp": 8}),
    ],
)
def test_the_shipped_configs_load(name, shape):
    config = load_config(ROOT / "configs" / f"{name}.yaml")
    assert config.mesh.shape == shape
    assert {a for s in config.strategies for a in getattr(s, "axes", ())} == set(shape)
