"""The host of `warmload ui`: in this process, or as the command."""

import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import torch

from warmload.hosts.standalone.host import StandaloneHost

_LIB = Path(__file__).parents[2] / "lib"


@contextmanager
def standalone(folder, *, budget=10**8, dtype=None, state=None):
    with tempfile.TemporaryDirectory() as scratch:
        host = StandaloneHost(folder, torch.device("cpu"), dtype, state or Path(scratch))
        host.service.store.chosen_budget_bytes = budget
        host.manager.start()
        try:
            host.manager.catalog.wait_until_known(60)
            yield host
        finally:
            host.manager.stop()
            join_our_threads()


def join_our_threads():
    for thread in [thread for thread in threading.enumerate() if thread.name.startswith("warmload")]:
        thread.join()


@contextmanager
def serving(scratch, *arguments):
    environment = os.environ | {"PYTHONPATH": str(_LIB), "TMPDIR": str(scratch), "TEMP": str(scratch)}
    environment |= {"XDG_STATE_HOME": str(scratch), "LOCALAPPDATA": str(scratch)}
    command = [sys.executable, "-m", "warmload", "ui", "--port", "0", "--device", "cpu", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield next(match[0] for line in server.stdout if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
        finally:
            server.terminate()
