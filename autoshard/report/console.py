"""What the commands print: plain text, and a progress bar where there is a terminal."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str, stream: TextIO | None = None) -> None:
    """Prints text that may hold users' names, so that none of it can command the terminal."""
    stream = stream or sys.stdout
    visible = CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = stream.encoding or "utf-8"
    print(visible.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def announce(text: str) -> None:
    """Prints once for the whole job."""
    if jax.process_index() == 0:
        show(text)


@contextlib.contextmanager
def progress_bar(steps: int) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(steps_done, status)`. Lines shown meanwhile scroll above the bar."""
    if not sys.stdout.isatty() or jax.process_index() > 0:
        yield lambda steps_done, status: None
        return
    columns = (
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=Console(file=sys.stdout), transient=True) as progress:
        task = progress.add_task("compiling", total=steps)
        yield lambda steps_done, status: progress.update(
            task, completed=steps_done, description=status
        )
