"""`autoshard launch -n N SCRIPT`: a job of several processes on this machine."""

import argparse
import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from autoshard.errors import ShardingError
from autoshard.mesh import MAX_SIMULATED_DEVICES
from autoshard.multihost.cluster import LOOPBACK
from autoshard.report.console import show

MAX_PROCESSES = 64
# How long the others have to report errors of their own, once one process has failed.
FAILURE_GRACE_SECONDS = 2
# How long the processes have to save a checkpoint, once SIGTERM is passed on to them.
SIGTERM_GRACE_SECONDS = 30

WORKER = Path(__file__).with_name("launch_worker.py")

# What has happened: a process's index and its exit status, or None and a signal to the launcher.
Events = queue.SimpleQueue[tuple[int | None, int]]


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "launch",
        help="run a script as several processes on this machine",
        description="Starts copies of a script, which join each other in autoshard.initialize(). "
        "If one fails, or on Ctrl-C, it ends them all.",
    )
    parser.add_argument(
        "-n", "--processes", type=int, required=True, metavar="N", help="how many processes"
    )
    parser.add_argument(
        "--devices-per-process",
        type=int,
        metavar="K",
        help="GPUs for each process, or simulated devices if JAX runs on the CPU (default: 1)",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module's name")
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    parser.add_argument(
        "arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="passed to the script"
    ).required = False
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    target = ["-m", arguments.script] if arguments.module else [arguments.script]
    address = f"{LOOPBACK}:{_free_port()}"
    events: Events = queue.SimpleQueue()
    workers: list[subprocess.Popen[bytes]] = []
    relays = []
    with _signals_as_events(events), _process_group() as group:
        for index in range(arguments.processes):
            worker = subprocess.Popen(
                [sys.executable, "-P", str(WORKER), *target, *arguments.arguments],
                env=_environment(index, address, arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=group,
            )
            workers.append(worker)
            relays.append(_in_thread(_relay, index, worker.stdout, sys.stdout.buffer, events))
            relays.append(_in_thread(_relay, index, worker.stderr, sys.stderr.buffer, events))
            _in_thread(lambda index, worker: events.put((index, worker.wait())), index, worker)
        status, cause = _supervise(workers, events)
    for worker in workers:
        worker.kill()  # It may have left the group.
        worker.wait()
    deadline = time.monotonic() + FAILURE_GRACE_SECONDS
    for relay in relays:
        # After success all output is due, however slowly it is read.
        relay.join(max(0, deadline - time.monotonic()) if status else None)
    if cause:
        show(f"autoshard: {cause}; all processes have ended.", sys.stderr)
    return status


def _check(arguments: argparse.Namespace) -> None:
    if not 1 <= arguments.processes <= MAX_PROCESSES:
        raise ShardingError(f"-n takes 1 to {MAX_PROCESSES} processes, not {arguments.processes}.")
    devices = arguments.devices_per_process
    most = MAX_SIMULATED_DEVICES // arguments.processes
    if devices is not None and not 1 <= devices <= most:
        raise ShardingError(f"--devices-per-process takes 1 to {most} devices, not {devices}.")
    if not arguments.module and not os.path.isfile(arguments.script):
        raise ShardingError(
            f"There is no script {arguments.script!r}. Name a Python file, or a module after -m, "
            "as in `autoshard launch -n 2 -m autoshard train`."
        )


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def _environment(index: int, address: str, arguments: argparse.Namespace) -> dict[str, str]:
    devices = arguments.devices_per_process or 1
    env = os.environ | {
        "AUTOSHARD_NUM_PROCESSES": str(arguments.processes),
        "AUTOSHARD_PROCESS_ID": str(index),
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_LOCAL_DEVICE_IDS": ",".join(map(str, range(index * devices, (index + 1) * devices))),
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PYTHONUNBUFFERED": "1",
        "TPU_SKIP_MDS_QUERY": "1",
    }
    if arguments.devices_per_process:
        env["AUTOSHARD_DEVICES_PER_PROCESS"] = str(devices)
    if env.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:
        env["no_grpc_proxy"] = LOOPBACK
    return env


@contextlib.contextmanager
def _process_group() -> Iterator[int]:
    """A process group that is killed when the block ends, even if the launcher is killed in it."""
    # The leader waits for the end of its input, which the system closes however we exit.
    with subprocess.Popen(
        ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"],
        stdin=subprocess.PIPE,
        process_group=0,
    ) as leader:
        yield leader.pid


@contextlib.contextmanager
def _signals_as_events(events: Events) -> Iterator[None]:
    previous = {
        number: signal.signal(number, lambda number, frame: events.put((None, number)))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _in_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _relay(index: int, source: IO[bytes], target: IO[bytes], events: Events) -> None:
    """Copies a process's output, with its index before each line."""
    with source:
        try:
            for line in source:
                target.write(b"[%d] %s\n" % (index, line.removesuffix(b"\n")))
                target.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), target.fileno())
            events.put((None, signal.SIGPIPE))


def _supervise(workers: list[subprocess.Popen[bytes]], events: Events) -> tuple[int, str]:
    """Waits until the job is over or must be ended. Returns its exit status, and why it failed."""
    running = len(workers)
    status, cause, deadline = 0, "", None
    while running:
        try:
            wait = None if deadline is None else max(0, deadline - time.monotonic())
            index, code = events.get(timeout=wait)
        except queue.Empty:
            break
        if index is not None:
            running -= 1
            if code and not status:
                status = code if code > 0 else 128 - code
                how = f"exited with status {code}" if code > 0 else f"was ended by {_name(-code)}"
                cause = f"process {index} {how}"
                deadline = time.monotonic() + FAILURE_GRACE_SECONDS
        elif code == signal.SIGTERM and not status:
            status, cause = 128 + code, "stopped by SIGTERM"
            deadline = time.monotonic() + SIGTERM_GRACE_SECONDS
            for worker in workers:
                worker.terminate()
        elif code != signal.SIGTERM:
            return status or 128 + code, cause or f"interrupted by {_name(code)}"
    return status, cause


def _name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
