"""Runs scripts as real jobs of local CPU processes, through `autoshard launch`."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 240

PRELUDE = """\
import json, os, sys
import jax, jax.numpy as jnp, numpy as np
import autoshard as ash

def report(value):
    print("REPORT", json.dumps(value, default=lambda array: np.asarray(array).tolist()))

ash.initialize()
"""


class Job:
    """A launcher, running or ended, and what it has printed."""

    def __init__(self, launcher, log, processes, timeout):
        self.launcher, self.log, self.processes = launcher, log, processes
        self.deadline = time.monotonic() + timeout

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def lines(self, process):
        prefix = f"[{process}] "
        whole_lines = self.output.split("\n")[:-1]
        return [line.removeprefix(prefix) for line in whole_lines if line.startswith(prefix)]

    def reports(self, process):
        """The values that a process has passed to `report`."""
        lines = (line.partition("REPORT ") for line in self.lines(process))
        return [json.loads(value) for _, found, value in lines if found]

    def worker(self, process):
        """One of the launcher's own children, as a `psutil.Process`."""
        children = psutil.Process(self.launcher.pid).children()
        return next(c for c in children if c.environ().get("AUTOSHARD_PROCESS_ID") == str(process))

    def wait(self):
        """The launcher's exit status."""
        self.wait_until(lambda: self.launcher.poll() is not None)
        return self.launcher.returncode

    def wait_until(self, condition):
        while True:
            ended = self.launcher.poll() is not None
            if condition():
                return
            assert not ended, f"The job ended early:\n{self.output}"
            assert time.monotonic() < self.deadline, f"The job ran out of time:\n{self.output}"
            time.sleep(0.02)


@contextlib.contextmanager
def launch(*arguments, processes=2, devices=1, timeout=TIMEOUT_SECONDS, env=None):
    """Yields a running `Job`; none of its processes outlives the block."""
    command = [sys.executable, "-m", "autoshard", "launch", "-n", processes]
    command += ["--devices-per-process", devices] if devices else []
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)} | (env or {})
    with tempfile.NamedTemporaryFile() as log:
        launcher = subprocess.Popen(
            [*map(str, command), *map(str, arguments)], env=env, stdout=log, stderr=log
        )
        try:
            yield Job(launcher, Path(log.name), processes, timeout)
        finally:
            launcher.kill()  # Its processes end with it.
            launcher.wait()


@contextlib.contextmanager
def launch_source(source, *arguments, prelude=PRELUDE, **options):
    """As `launch`, for a script's text. It has the prelude's imports, and has joined the job."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(prelude + textwrap.dedent(source))
        with launch(script, *arguments, **options) as job:
            yield job


def run_source(source, *arguments, **options):
    """Runs a script's text to a good end. Returns, for each process, the list of its reports."""
    with launch_source(source, *arguments, **options) as job:
        assert job.wait() == 0, job.output
        return [job.reports(process) for process in range(job.processes)]


def assert_ended(pids, seconds=10):
    def is_running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    while running := list(filter(is_running, pids)):
        assert time.monotonic() < deadline, f"Still running: {running}"
        time.sleep(0.02)
