"""Starts a web UI in a memory cgroup.

The shell command runs it in the foreground, with --api and with $DATA_DIR as its --data-dir. That folder is empty at
the first start, so the command links Warmload into its extensions, and it stays through a restart.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from memory_group import MemoryGroup
from warmload.common.units import format_bytes
from warmload.system.page_cache import drop_from_page_cache
from web_ui import HostError, Selection, WebUi

_START_SECONDS = 900
_ROUTES_SECONDS = 60
_READY_PATH = "/sdapi/v1/samplers"
_STARTED = b"Startup time"  # A request before that can stop a web UI from adding its API.


@dataclass(frozen=True)
class Launcher:
    command: str
    url: str
    group: MemoryGroup
    folder: Path
    with_warmload: bool

    def start(self) -> WebUi:
        """Or restart."""
        self.group.stop_all()
        host, log = WebUi(self.url), self.folder / "log.txt"
        if host.answers(_READY_PATH):
            sys.exit(f"A web UI is already running at {self.url}.")
        environment = os.environ | {"DATA_DIR": str(self.folder / "data"), "PYTHONUNBUFFERED": "1"}
        with log.open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            shell = self.group.start(["sh", "-c", self.command], env=environment, **streams)
        deadline = time.monotonic() + _START_SECONDS
        while not (_STARTED in log.read_bytes() and host.answers(_READY_PATH)):
            if shell.poll() is not None or time.monotonic() > deadline:
                raise HostError(f"The web UI did not start:\n{log.read_text(errors='replace')[-2000:]}")
            time.sleep(0.2)
        if host.process.pid not in self.group.pids():
            sys.exit(f"The web UI at {self.url} is not the one that the command started.")
        deadline = time.monotonic() + _ROUTES_SECONDS  # Extensions add their routes after the API's.
        while host.has_warmload() != self.with_warmload:
            if not self.with_warmload or time.monotonic() > deadline:
                sys.exit(f"The web UI at {self.url} should be {'with' if self.with_warmload else 'without'} Warmload.")
            time.sleep(0.2)
        return host


@contextmanager
def fresh_launcher(
    command: str, url: str, limit: int | None, files: Iterable[Path], *, with_warmload: bool
) -> Iterator[Launcher]:
    drop_from_page_cache(*files)  # A cached page stays charged to whoever read it first.
    with TemporaryDirectory() as folder, MemoryGroup(limit) as group:
        Path(folder, "data").mkdir()
        yield Launcher(command, url, group, Path(folder), with_warmload)


def find_files(folder: Path, selections: Iterable[Selection]) -> list[Path]:
    """The distinct files. They are needed before there is a host to ask."""
    present = [Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names]
    found = []
    for name in dict.fromkeys(name for each in selections for name in (each.checkpoint, *each.modules)):
        matches = [path for path in present if path.as_posix().endswith(f"/{name}")]
        if len(matches) != 1:
            sys.exit(f"{folder} has {len(matches)} files named {name}.")
        found += matches
    return found


def add_limit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", type=Path, required=True, metavar="FOLDER", help="the hosts' models folder")
    limit = parser.add_mutually_exclusive_group(required=True)
    limit.add_argument("--limit", type=float, metavar="GB")
    limit.add_argument("--room", type=float, metavar="GB", help="the limit is this above a host with a model loaded")


def host_use(command: str, url: str, selection: Selection, *, with_warmload: bool) -> int:
    """The anonymous memory of a host that has drawn an image, and caches nothing."""
    with fresh_launcher(command, url, None, [], with_warmload=with_warmload) as launcher:
        host = launcher.start()
        host.wait_for_first_model()
        if with_warmload:
            host.set(warmload_ram_budget="0")
        host.select_and_draw(selection)
        time.sleep(2)  # A load's buffers are freed late.
        used = launcher.group.anonymous()
    print(f"With {selection.checkpoint} loaded, the host uses {format_bytes(used)}.", flush=True)
    return used


def check_limit(limit: int) -> None:
    """Beyond what is available, the machine would run out first, and might end another program."""
    if limit > (available := psutil.virtual_memory().available):
        sys.exit(f"The limit is {format_bytes(limit)}, but only {format_bytes(available)} are available.")
