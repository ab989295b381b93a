"""The manager on a library of 2,000 checkpoints, beside one of 200. It needs Chromium and playwright.

PYTHONPATH=lib python benchmarks/library.py [--runs N]

The files are sparse, with a header as large as SD 1.5's. Each start is a first one, with nothing remembered.
In a third library, each of the 20 subfolders also links to all of them.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, product
from pathlib import Path

import psutil
from playwright.sync_api import Browser, Page, sync_playwright

from bars import Bar, report, spread
from warmload.manager.catalog.facts import KnownFacts
from warmload.system.page_cache import drop_from_page_cache

FEW, MANY, LINKED = "200 files", "2,000 files", "2,000 files with links"
COUNTS = {FEW: 200, MANY: 2000, LINKED: 2000}
SUBFOLDERS = [f"style-{index}" for index in range(20)]
TENSORS, TENSOR_BYTES = 1130, 2 * 768 * 4
IDLE_SECONDS = 20
NEW_FILE_BAR_SECONDS = 5

Times = dict[tuple[str, str], list[float]]


def write_checkpoint(path: Path) -> None:
    entries = {
        f"model.diffusion_model.output_blocks.{index}.1.transformer_blocks.0.attn2.to_k.weight": {
            "dtype": "F16",
            "shape": [4, 768],
            "data_offsets": [index * TENSOR_BYTES, (index + 1) * TENSOR_BYTES],
        }
        for index in range(TENSORS)
    }
    header = json.dumps(entries).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(TENSORS * TENSOR_BYTES - 1, os.SEEK_CUR)
        file.write(b"\x01")  # Otherwise it would count as an unfinished download.


def ask(url: str) -> bytes:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
        return bytes(answer.read())


@contextmanager
def serving(models: Path, state: Path) -> Iterator[tuple[str, psutil.Process]]:
    for path in models.rglob("*.safetensors"):
        drop_from_page_cache(path)
    command = [sys.executable, "-m", "warmload", "ui", "--port", "0", "--models", str(models), "--state", str(state)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            yield url, psutil.Process(server.pid)
        finally:
            server.terminate()


@contextmanager
def timed(seconds: list[float]) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - began)


def open_table(browser: Browser, url: str, seconds: list[float]) -> Page:
    page = browser.new_page()
    page.route(lambda address: not address.startswith(url), lambda route: route.abort())
    with timed(seconds):
        page.goto(url, wait_until="commit")
        page.locator("tbody tr").last.get_by_text("SD 1.x").wait_for()
    return page


def wait_for_headers(page: Page, state: str) -> None:
    while not KnownFacts(Path(state)).file.path.exists():  # It is saved once every header is read.
        page.wait_for_timeout(200)


def one_run(browser: Browser, models: Path, library: str, times: Times) -> None:
    with tempfile.TemporaryDirectory() as state, serving(models, Path(state)) as (url, server):
        ask(url)
        times["start", library].append(time.time() - server.create_time())
        page = open_table(browser, url, times["table", library])
        wait_for_headers(page, state)
        with timed(times["new file", library]):
            write_checkpoint(new := models / "0-new.safetensors")
            page.locator("tbody tr", has_text=new.name).locator(".warmload-cold").wait_for()
        new.unlink()
        page.close()


def idle_reads(browser: Browser, models: Path) -> int:
    with tempfile.TemporaryDirectory() as state, serving(models, Path(state)) as (url, server):
        wait_for_headers(page := open_table(browser, url, []), state)
        for path in [*models.rglob("*.safetensors"), *Path(state).glob("*.json")]:
            drop_from_page_cache(path)
        before = server.io_counters().read_bytes
        page.wait_for_timeout(IDLE_SECONDS * 1000)
        return server.io_counters().read_bytes - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    times: Times = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        folders = {library: Path(scratch, str(number)) for number, library in enumerate(COUNTS)}
        for library, folder in folders.items():
            for index, subfolder in zip(range(COUNTS[library]), cycle(SUBFOLDERS)):
                write_checkpoint(folder / subfolder / f"model-{index}.safetensors")
        for subfolder, other in product(SUBFOLDERS, repeat=2):
            (folders[LINKED] / subfolder / f"to-{other}").symlink_to(folders[LINKED] / other)
        chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        for _ in range(runs):
            for library, folder in folders.items():
                one_run(browser, folder, library, times)
        idle_bytes = idle_reads(browser, folders[LINKED])
    cases = [("Start, until the page is served", "start", 1.1), ("Open the table", "table", 3.0)]
    status = report(
        Bar(f"{case}, {library}", times[key, library], FEW, times[key, FEW], bar)
        for case, key, bar in cases
        for library in (MANY, LINKED)
    )
    new_file = times["new file", MANY] + times["new file", LINKED]
    print(f"A new file is listed as whole after {spread(new_file)} (bar: {NEW_FILE_BAR_SECONDS})")
    print(f"An idle page read {idle_bytes} bytes from disk in {IDLE_SECONDS} s (bar: 0)")
    return int(bool(status or idle_bytes or max(new_file) > NEW_FILE_BAR_SECONDS))


if __name__ == "__main__":
    sys.exit(main())
