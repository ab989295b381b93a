"""The host of `warmload ui`: in this process, or as the command."""

import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import torch

from support.processes import running
from warmload.hosts.standalone.host import StandaloneHost
from warmload.manager.settings import RAM_BUDGET

_MAIN = "import runpy; runpy.run_module('warmload', run_name='__main__')"


@contextmanager
def standalone(folder, *, budget=10**8, dtype=None, state=None, reads_ahead=False, device="cpu"):
    with tempfile.TemporaryDirectory() as scratch:
        options = {} if budget is None else {RAM_BUDGET: f"{budget / 1e9:.9f}"}
        host = StandaloneHost(folder, torch.device(device), dtype, state or Path(scratch), options)
        host.service.afterwards.may_read = reads_ahead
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
def serving(scratch, *arguments, first=""):
    """`first` is code that runs before the command."""
    environment = dict.fromkeys(("TMPDIR", "TEMP", "XDG_STATE_HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"), str(scratch))
    command = ["ui", "--port", "0", "--device", "cpu", *arguments]
    with running(f"{first}\n{_MAIN}", command, r"http://127\.0\.0\.1:\d+(?=\D)", environment) as (_, url):
        yield url
