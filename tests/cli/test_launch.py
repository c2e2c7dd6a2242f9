"""`autoshard launch`, with real processes. Most of the scripts import no JAX, to be quick."""

import signal
import time

import pytest

from autoshard.cli.main import main
from tests.processes import assert_ended, launch_source, run_source

PLAIN = """\
import json, os, signal, subprocess, sys, time
INDEX = int(os.environ["AUTOSHARD_PROCESS_ID"])
def report(value):
    print("REPORT", json.dumps(value))
"""

STUBBORN = """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    report([os.getpid(), subprocess.Popen(["sleep", "600"]).pid])
    time.sleep(600)
"""


def pids_once_started(job):
    job.wait_until(lambda: job.reports(0) and job.reports(1))
    return [*job.reports(0)[0], *job.reports(1)[0]]


def test_each_line_is_prefixed_and_arguments_pass_unchanged(tmp_path, capfd):
    (tmp_path / "sibling.py").write_text("NAME = 'sibling'")
    script = tmp_path / "a script.py"
    script.write_text(
        "import sys, sibling\n"
        "print(__name__, sibling.NAME, sys.argv[1:], 'jax' in sys.modules)\n"
        "sys.stderr.write('no newline')"
    )
    assert main(["launch", "-n", "2", str(script), "-n", "5", "-m", "a b"]) == 0
    output, errors = capfd.readouterr()
    line = "__main__ sibling ['-n', '5', '-m', 'a b'] False"
    assert sorted(output.splitlines()) == [f"[0] {line}", f"[1] {line}"]
    assert sorted(errors.splitlines()) == ["[0] no newline", "[1] no newline"]


@pytest.mark.parametrize(
    ("failure", "status", "cause"),
    [
        ("sys.exit(7)", 7, "exited with status 7"),
        ("os.kill(os.getpid(), 9)", 137, "was ended by SIGKILL"),
        # As when JAX's exit handler waits for the other processes.
        ("import atexit; atexit.register(time.sleep, 600); 1 / 0", 1, "exited with status 1"),
    ],
)
def test_one_failure_ends_the_rest(tmp_path, capfd, failure, status, cause):
    script = tmp_path / "script.py"
    script.write_text(f"{PLAIN}if INDEX == 1:\n    {failure}\nprint(os.getpid())\ntime.sleep(600)")
    started = time.monotonic()
    assert main(["launch", "-n", "2", str(script)]) == status
    assert time.monotonic() - started < 30
    output, errors = capfd.readouterr()
    assert f"autoshard: process 1 {cause}" in errors
    assert_ended([int(output.removeprefix("[0] "))])


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_nothing_outlives_the_launcher(number, status):
    with launch_source(STUBBORN, prelude=PLAIN) as job:
        pids = pids_once_started(job)
        job.launcher.send_signal(number)
        assert job.wait() == status
        assert_ended(pids)


def test_sigterm_is_passed_on_with_time_to_save():
    source = """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print("saved"), sys.exit()))
        report([])
        time.sleep(600)
    """
    with launch_source(source, prelude=PLAIN) as job:
        pids_once_started(job)
        job.launcher.terminate()
        assert job.wait() == 143
        assert job.lines(0)[-1] == job.lines(1)[-1] == "saved"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", "0", __file__], "1 to 64 processes"),
        (["-n", "100000", __file__], "1 to 64 processes"),
        (["-n", "2", "--devices-per-process", "0", __file__], "1 to 1024 devices"),
        (["-n", "2", "nothing.py"], "no script 'nothing.py'"),
    ],
)
def test_bad_arguments_start_nothing(capsys, arguments, message):
    assert main(["launch", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "simulated"), [(None, 2), (2, 4)])
def test_the_processes_join_on_loopback_whatever_is_simulated(devices, simulated):
    source = f"""
        import jax, psutil
        import autoshard as ash
        from jax.experimental.multihost_utils import process_allgather

        ash.simulate({simulated})
        ash.initialize()
        ash.initialize()
        indices = process_allgather(jax.process_index()).tolist()
        ash.simulate({simulated})
        sockets = psutil.Process().net_connections()
        hosts = {{each.laddr.ip.removeprefix("::ffff:") for each in sockets}}
        report([jax.device_count(), indices, list(hosts)])
    """
    assert run_source(source, prelude=PLAIN, devices=devices) == [[[4, [0, 1], ["127.0.0.1"]]]] * 2
