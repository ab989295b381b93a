"""Holds whole switches in a web UI to their bars, timed through its API. Both hosts run on this machine.

python benchmarks/switches.py STOCK_URL WARMLOAD_URL FIRST SECOND [--hdd NAME ...] [--host a1111|forge|reforge|neo]

A1111's switch is the request that selects. The forks put work off, so theirs is what it adds to the next image.
"""

import argparse
import sys
import time
from collections.abc import Iterator

from bars import Bar, PeakMemory, check_extra_memory, report
from warmload.cli.benchmark.baselines import PlainRead
from warmload.system.page_cache import drop_from_page_cache
from web_ui import Selection, WebUi

_WARM_BARS = {"a1111": 1.0, "forge": 1 / 5, "reforge": 1 / 10, "neo": 1 / 5}


class Host(WebUi):
    def __init__(self, url: str, draws: bool) -> None:
        super().__init__(url)
        self._draws = draws

    def switch(self, selection: Selection) -> float:
        seconds = self.select(selection)
        if self._draws:
            seconds += self.draw(selection).seconds - self.draw(selection).seconds
        self.check_selected(selection)
        return seconds


def warm_switches(stock: Host, warm: Host, pair: list[Selection], runs: int, limit: float) -> Bar:
    ours, theirs = [], []
    for turn in range(-len(pair), runs + runs % 2):
        selection, began = pair[turn % 2], time.time()
        PlainRead(warm.files(selection), 1, direct=False)()
        theirs.append(stock.switch(selection))
        ours.append(warm.switch(selection))
        if turn >= 0 and warm.load_since(began)["source"] != "ram":
            sys.exit(f"{selection.checkpoint} did not come from RAM. Is there room for it?")
        warm.wait_until_quiet()
    return Bar("Warm", ours[len(pair) :], "stock, file cached", theirs[len(pair) :], limit)


def hard_disk_switches(stock: Host, warm: Host, slow: list[Selection], elsewhere: Selection) -> Iterator[Bar]:
    def cold(host: Host, selection: Selection) -> float:
        drop_from_page_cache(*host.files(selection))
        return host.switch(selection)

    ours, plain, extra = [], [], 0
    for selection in slow:
        if warm.entry(selection)["sha256"] is not None:
            sys.exit(
                f"The host already knows the hash of {selection.checkpoint}. Give it one that it has never loaded."
            )
        warm.wait_until_quiet()
        drop_from_page_cache(*(paths := warm.files(selection)))
        began = time.perf_counter()
        PlainRead(paths, 1, direct=False)()
        plain.append(time.perf_counter() - began)
        with PeakMemory(warm.process.pid) as peak:
            ours.append(cold(warm, selection))
            warm.wait_for_hash(selection)
        extra = max(extra, peak.growth - paths[0].stat().st_size)
    yield Bar("Hard disk, hash unknown", ours, "plain read", plain, 1.15)
    for selection in (slow[0], elsewhere):  # Stock's first switch is the faster: hashing fills the page cache.
        stock.switch(selection)
    warm.switch(elsewhere)
    warm.act("evict", slow[0])
    warm.wait_until_quiet()
    yield Bar("Hard disk, hash known", [cold(warm, slow[0])], "stock", [cold(stock, slow[0])], None)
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
    pair = list(map(Selection, options.names))
    missed = report([warm_switches(stock, warm, pair, options.runs, _WARM_BARS[options.host])])
    if options.hdd:
        missed |= report(hard_disk_switches(stock, warm, list(map(Selection, options.hdd)), pair[0]))
    return missed


if __name__ == "__main__":
    sys.exit(main())
