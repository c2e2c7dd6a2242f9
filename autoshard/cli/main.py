"""The entry point: picks a subcommand, and turns what a user can mend into a short message."""

import argparse
import os
import sys
from collections.abc import Sequence

from autoshard.cli import launch, plan, train
from autoshard.errors import ShardingError
from autoshard.report.console import show

# Each has `add_parser(subcommands)`, which sets `run` to a function of the parsed arguments.
# That returns the exit status, or None for success.
COMMANDS = (train, plan, launch)

# What shells report for a process that a signal ended.
INTERRUPTED = 130
BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="autoshard", description="Run a step that was written for one device on a mesh."
    )
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_parser(subcommands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except ShardingError as error:
        show(f"autoshard: error: {error}", sys.stderr)
        return 1
    except KeyboardInterrupt:
        show("autoshard: interrupted", sys.stderr)
        # XLA may still be compiling in a thread, which crashes if Python shuts down under it.
        os._exit(INTERRUPTED)
    except BrokenPipeError:
        # Python flushes stdout once more on exit, which would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
