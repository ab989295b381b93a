"""Other processes. On Linux they are forked from one that has imported torch and Gradio, which takes seconds."""

import multiprocessing
import os
import re
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from support.waiting import wait_until

_STARTER = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
if sys.platform == "linux":
    _STARTER.set_forkserver_preload(["torch", "gradio"])


def _hang(*args, **kwargs):
    print("ready", flush=True)
    time.sleep(600)


def _run(code, arguments, environment, output):
    os.environ.update(environment)
    tempfile.tempdir = None  # So that it follows the environment.
    sys.argv[1:] = arguments
    sys.stdout = open(output, "w", buffering=1, encoding="utf-8")  # noqa: SIM115
    exec(code, {"os": os, "sys": sys, "hang": _hang})


@contextmanager
def running(code, arguments, until, environment=()):
    """Gives the process, and the first text that it prints that matches `until`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        (output := Path(scratch, "output")).touch()
        process = _STARTER.Process(target=_run, args=(code, [*map(str, arguments)], dict(environment), output))

        def printed():
            assert process.is_alive(), output.read_bytes()
            return re.search(until, output.read_text("utf-8", "replace"))

        process.start()
        try:
            yield process, wait_until(printed, 300)[0]
        finally:
            process.terminate()
            process.join()


def kill_when_it_hangs(code, *arguments):
    """`code` arranges for `hang` to be called. The process gets no chance to tidy up."""
    with running(f"{code}\nimport time; time.sleep(600)", arguments, "ready\n") as (process, _):
        process.kill()
