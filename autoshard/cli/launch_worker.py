"""Runs one process of `autoshard launch`, as `python SCRIPT` or `python -m MODULE` would.

A process that fails waits in JAX's exit handler for the others, which wait for it in a collective.
This one leaves, so that the launcher learns of the failure. It is run by path and imports no JAX,
since a script may set JAX's environment variables first.
"""

import os
import runpy
import sys
import threading

CLEAN_UP_SECONDS = 3


def _leave_soon(status: int) -> None:
    timer = threading.Timer(CLEAN_UP_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()


def _run() -> None:
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    try:
        _run()
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        if code not in (None, 0):
            _leave_soon(code if isinstance(code, int) else 1)
        raise
