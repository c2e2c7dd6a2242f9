import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from autoshard.cli.main import main
from autoshard.cli.train import DEMO_CONFIG

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "autoshard", "train"]
FRESH_ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}

OWN_MODEL = """
from flax import nnx

class Bigram(nnx.Module):
    def __init__(self, scale, rngs):
        self.scale = float(scale)
        self.embed = nnx.Embed(256, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(8, 256, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.dropout(self.embed(tokens))) * self.scale
"""


def losses_in(output):
    found = re.findall(r"^step +(\d+)/\d+  loss (\S+)", output, re.MULTILINE)
    return {int(step): float(loss) for step, loss in found}


@pytest.fixture
def own_model(tmp_path, monkeypatch):
    (tmp_path / "bigram.py").write_text(OWN_MODEL)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda scale: {"factory": "bigram:Bigram", "arguments": {"scale": scale}}
    sys.modules.pop("bigram", None)


@pytest.fixture
def interruptible_children():
    """A test run that was started in the background would pass on an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_the_demo_job_shows_its_plan_and_learns(tmp_path, capsys):
    short_demo = tmp_path / "demo.yaml"
    short_demo.write_text(re.sub(r" steps: \d+", " steps: 22", DEMO_CONFIG.read_text()))
    assert main(["train", str(short_demo)]) == 0
    output = capsys.readouterr().out
    assert "all-reduce" in output
    assert re.search(r"step 22/22 .* [\d,]+ tokens/s", output)
    assert "\x1b" not in output
    losses = losses_in(output)
    assert list(losses) == [1, 20, 22]
    assert losses[22] < losses[1] - 1.5


def test_a_users_model_trains_with_placed_parameters(write_config, own_model, capsys):
    place = {"Place": {"placements": {"head.kernel": [None, "tp"]}}}
    config = write_config(
        model=own_model(1), mesh={"dp": 2, "tp": 2}, strategies=[{"DataParallel": "dp"}, place]
    )
    assert main(["train", str(config)]) == 0
    losses = losses_in(capsys.readouterr().out)
    assert losses[12] < losses[1] - 0.5


def test_a_loss_that_is_not_finite_stops_the_run(write_config, own_model, capsys):
    assert main(["train", str(write_config(model=own_model("nan")))]) == 1
    assert "The loss is nan at step 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"trainnig": {}}, "Did you mean 'training'"),
        ({"mesh": {"dp": 16}}, "needs 16 devices"),
        ({"strategies": [{"TensorParallel": {"axis": "dp", "row": "mlp.dwn"}}]}, "mlp.dwn"),
        ({"data": {"text": "\x1b[2J[red].txt"}}, r"\x1b[2J[red].txt"),
    ],
)
def test_bad_input_is_a_message_and_a_failing_status(write_config, capsys, sections, message):
    assert main(["train", str(write_config(**sections))]) == 1
    output, errors = capsys.readouterr()
    assert errors.startswith("autoshard: error: ")
    assert message in errors
    assert not losses_in(output)


@pytest.mark.usefixtures("interruptible_children")
def test_a_fresh_process_simulates_its_devices_and_stops_cleanly_on_ctrl_c(write_config, own_model):
    config = write_config(
        simulate=2, model=own_model(1), training={"steps": 10**6, "sequence_length": 8}
    )
    with subprocess.Popen(
        [*COMMAND, config],
        cwd=ROOT,
        env=FRESH_ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            trained = any("tokens/s" in line for line in process.stdout)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert trained, errors
    assert process.returncode == 130
    assert errors.endswith("autoshard: interrupted\n")
    assert "Traceback" not in errors


@pytest.mark.slow
def test_with_no_config_the_demo_learns_english():
    output = subprocess.check_output(COMMAND, cwd=ROOT, env=FRESH_ENVIRONMENT, text=True)
    first, *_, last = losses_in(output).values()
    assert first > 5
    assert last < 2.2
