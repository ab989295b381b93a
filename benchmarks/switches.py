"""Holds whole switches in a web UI to their bars, timed through its API. Both hosts run on this machine.

python benchmarks/switches.py STOCK_URL WARMLOAD_URL FIRST SECOND [--hdd NAME ...] [--host a1111|forge|reforge|neo]

A1111's switch is the request that selects. The forks put work off, so theirs is what it adds to the next image.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil

from bars import Bar, PeakMemory, check_extra_memory, report
from warmload.cli.benchmark.baselines import PlainRead
from warmload.system.page_cache import drop_from_page_cache

_WARM_BARS = {"a1111": 1.0, "forge": 1 / 5, "reforge": 1 / 10, "neo": None}
_IMAGE = {"prompt": "a lighthouse", "seed": 1, "steps": 1, "width": 64, "height": 64, "sampler_name": "Euler"}


class Host:
    def __init__(self, url: str, *, draws: bool) -> None:
        self._client = httpx.Client(base_url=url, timeout=1800, trust_env=False)
        self._draws = draws

    def set(self, **options: str) -> float:
        return self._time("/sdapi/v1/options", options)

    def switch(self, name: str, source: str | None = None) -> float:
        """The host answers "success" whatever happened, so the outcome is checked."""
        seconds = self.set(sd_model_checkpoint=name)
        if self._draws:
            seconds += self._time("/sdapi/v1/txt2img", _IMAGE) - self._time("/sdapi/v1/txt2img", _IMAGE)
        if not self._get("/sdapi/v1/options")["sd_model_checkpoint"].startswith(name):
            sys.exit(f"{name} did not load.")
        if source is not None and self._get("/warmload/v1/loads")[0]["source"] != source:
            sys.exit(f"{name} did not come from {source}. Is there RAM for two warm checkpoints?")
        return seconds

    def entry(self, name: str) -> Any:
        return next(model for model in self._get("/sdapi/v1/sd-models") if model["title"].startswith(name))

    def wait_for_hash(self, name: str) -> None:
        while self.entry(name)["sha256"] is None:
            time.sleep(0.2)

    @property
    def pid(self) -> int | None:
        port = self._client.base_url.port
        return next(
            c.pid for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr and c.laddr.port == port
        )

    def _time(self, path: str, request: object) -> float:
        began = time.perf_counter()
        self._client.post(path, json=request).raise_for_status()
        return time.perf_counter() - began

    def _get(self, path: str) -> Any:
        return self._client.get(path).raise_for_status().json()


def cached_switches(stock: Host, warm: Host, names: list[str], runs: int, kind: str) -> Iterator[Bar]:
    for name in names:
        stock.switch(name)
        warm.switch(name)
        warm.wait_for_hash(name)
    one_model = f"{Path(warm.entry(names[0])['filename']).stat().st_size * 1.5 / 1e9}"
    cases = [
        ("Cached by the system", "0", "disk", 1.2),
        ("Cached by the system, filling the cache", one_model, "disk", None),
        ("Warm", "1000", "ram", _WARM_BARS[kind]),
    ]
    for case, budget, source, limit in cases if kind == "a1111" else cases[2:]:
        warm.set(warmload_ram_budget=budget)
        ours, theirs = [], []
        for turn in range(-len(names), runs + runs % 2):
            name = names[turn % 2]
            PlainRead([Path(warm.entry(name)["filename"])], 1, direct=False)()
            seconds = stock.switch(name), warm.switch(name, source if turn >= 0 else None)
            if turn >= 0:
                theirs.append(seconds[0])
                ours.append(seconds[1])
        yield Bar(case, ours, "stock, file cached", theirs, limit)


def hard_disk_switches(stock: Host, warm: Host, names: list[str], elsewhere: str) -> Iterator[Bar]:
    def cold(host: Host, name: str) -> float:
        drop_from_page_cache(Path(host.entry(name)["filename"]))
        return host.switch(name)

    warm.set(warmload_ram_budget="0")  # So that the next loads fill a cache, and its growth is known.
    warm.set(warmload_ram_budget="1000")
    ours, plain, extra = [], [], 0
    for name in names:
        if warm.entry(name)["sha256"] is not None:
            sys.exit(f"The host already knows the hash of {name}. Give it a name that it has never loaded.")
        path = Path(warm.entry(name)["filename"])
        drop_from_page_cache(path)
        began = time.perf_counter()
        PlainRead([path], 1, direct=False)()
        plain.append(time.perf_counter() - began)
        with PeakMemory(warm.pid) as peak:
            ours.append(cold(warm, name))
            warm.wait_for_hash(name)
        extra = max(extra, peak.growth - path.stat().st_size)
    yield Bar("Hard disk, hash unknown", ours, "plain read", plain, 1.15)
    warm.set(warmload_ram_budget="0")
    warm.set(warmload_ram_budget="1000")
    for name in (names[0], elsewhere):  # Stock's first switch is the faster: hashing fills the page cache.
        stock.switch(name)
    warm.switch(elsewhere)
    yield Bar("Hard disk, hash known", [cold(warm, names[0])], "stock", [cold(stock, names[0])], None)
    check_extra_memory(extra)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stock")
    parser.add_argument("warmload")
    parser.add_argument("names", nargs=2, help="two fp16 checkpoints of one architecture, as the hosts list them")
    parser.add_argument("--hdd", nargs="+", help="more of them, on a hard disk, that Warmload's host has not hashed")
    parser.add_argument("--host", choices=_WARM_BARS, default="a1111")
    parser.add_argument("--runs", type=int, default=16)
    options = parser.parse_args()
    stock, warm = (Host(url, draws=options.host != "a1111") for url in (options.stock, options.warmload))
    try:
        missed = report(cached_switches(stock, warm, options.names, options.runs, options.host))
        if options.hdd:
            missed |= report(hard_disk_switches(stock, warm, options.hdd, options.names[0]))
    finally:
        warm.set(warmload_ram_budget="Automatic")
    return missed


if __name__ == "__main__":
    sys.exit(main())
