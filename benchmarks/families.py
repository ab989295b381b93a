"""Holds switches between selections to their bars, timed through the API. Both hosts run on this machine.

python benchmarks/families.py STOCK_URL WARMLOAD_URL SELECTIONS.json FIRST OTHER --host HOST [--hdd NAME]

FIRST, OTHER and NAME are keys of that file, which docs/testing.md describes. FIRST and OTHER differ in architecture.
A1111's switch is the request that selects. The forks put work off, so theirs is what it adds to the next image.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

from bars import Bar, report
from warmload.cli.benchmark.baselines import PlainRead
from warmload.common.units import MIB
from warmload.formats.shards import find_model, header_of
from warmload.system.page_cache import drop_from_page_cache
from web_ui import IMAGE, Selection, WebUi, read_selections

_FORK_BARS = (1 / 5, 1 / 3)
_WARM_BARS = {"a1111": (None, 1.0), "forge": _FORK_BARS, "reforge": _FORK_BARS, "neo": _FORK_BARS}
_HARD_DISK_BAR = 1.1
_MEMORY_BAR = 512 * MIB  # Or twice the largest tensor.


class Host(WebUi):
    def __init__(self, url: str, kind: str, *, new_prompts: bool) -> None:
        super().__init__(url)
        self._draws = kind != "a1111"
        self._prompt_numbers = count() if new_prompts else None

    def load(self, selection: Selection) -> float:
        """In the forks, with the first image."""
        return self.select(selection) + self._draw(selection)

    def switch(self, selection: Selection, source: str | None = None) -> float:
        began = time.time()
        seconds = self.load(selection) - self._draw(selection)
        self.check_selected(selection)
        if source is not None and (load := self.load_since(began))["source"] != source:
            sys.exit(f"{selection.checkpoint} came from {load['source']}, not {source}. Do both selections fit in RAM?")
        return seconds

    def _draw(self, selection: Selection) -> float:
        request, prompts = IMAGE | selection.request, {}
        if self._prompt_numbers is not None:
            number = next(self._prompt_numbers)
            prompts = {name: f"{request.get(name, '')} {number}" for name in ("prompt", "negative_prompt")}
        return self.draw(selection, **prompts).seconds if self._draws else 0.0


def warm_switches(stock: Host, warm: Host, pair: list[Selection], runs: int, limit: float | None) -> Iterator[Bar]:
    """One row for each direction, since two architectures can differ in size."""
    for selection in pair:
        stock.load(selection)
        warm.load(selection)
        warm.wait_until_quiet()
    ours: list[list[float]] = [[], []]
    theirs: list[list[float]] = [[], []]
    for side in [0, 1] * runs:
        PlainRead(stock.files(pair[side]), 1, direct=False)()
        theirs[side].append(stock.switch(pair[side]))
        ours[side].append(warm.switch(pair[side], "ram"))
        warm.wait_until_quiet()
    for side in 1, 0:
        case = f"Warm, {pair[1 - side].checkpoint} to {pair[side].checkpoint}"
        yield Bar(case, ours[side], "stock, files cached", theirs[side], limit)


def hard_disk_switches(warm: Host, slow: Selection, elsewhere: Selection, runs: int) -> Bar:
    paths = warm.files(slow)
    if set(paths) & set(warm.files(elsewhere)):
        sys.exit(f"{slow.checkpoint} shares a file with {elsewhere.checkpoint}, so it would not be cold.")
    ours, plain = [], []
    for _ in range(runs):
        warm.set(warmload_ram_budget="0")  # Empties the cache.
        warm.load(elsewhere)
        warm.act("evict", slow)  # Or it would be read ahead.
        warm.wait_until_quiet()
        read = PlainRead(paths, 1, direct=False)
        drop_from_page_cache(*paths)
        began = time.perf_counter()
        read()
        plain.append(time.perf_counter() - began)
        drop_from_page_cache(*paths)
        warm.set(warmload_ram_budget="Automatic")
        ours.append(warm.switch(slow, "disk"))
        warm.wait_for_hash(slow)
    return Bar(f"Hard disk, the {len(paths)} files of {slow.checkpoint}", ours, "plain read", plain, _HARD_DISK_BAR)


def extra_memory(warm: Host, selection: Selection) -> int:
    """How far a load rose above both the level before it and that after it, which hold the models and the cache.

    Later samples are left out: on a CPU they have the first image's activations.
    """
    warm.wait_until_quiet()
    process, began = warm.process, time.time()
    samples = [(began, process.memory_info().rss)]
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(warm.load, selection)
        while not loading.done():
            samples.append((time.time(), process.memory_info().rss))
            time.sleep(0.002)
        loading.result()
    load = warm.load_since(began)
    peak = max(rss for moment, rss in samples if moment <= load["started_at"] + load["seconds"])
    return int(max(0, peak - max(samples[0][1], process.memory_info().rss)))


def report_memory(warm: Host, case: str, pair: list[Selection], budget: str) -> int:
    """Apart from the timed switches, which the sampling would slow. Returns the exit status."""
    headers = [header_of(find_model(path)) for selection in pair for path in warm.files(selection)]
    limit = max(_MEMORY_BAR, *(2 * tensor.nbytes for header in headers for tensor in header.tensors.values()))
    warm.set(warmload_ram_budget=budget)
    for selection in pair:
        warm.load(selection)
    extra = max(extra_memory(warm, selection) for selection in pair)
    verdict = f"bar: {limit / MIB:.0f}, {'MISSED' if extra > limit else 'met'}"
    print(f"RAM beyond the model and the cache, {case}: {extra / MIB:.0f} MiB ({verdict})", flush=True)
    return int(extra > limit)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stock")
    parser.add_argument("warmload")
    parser.add_argument("selections", type=Path)
    parser.add_argument("first", help="its two checkpoints are the switch within a family")
    parser.add_argument("other", help="its first checkpoint is the other architecture")
    parser.add_argument("--host", choices=_WARM_BARS, required=True)
    parser.add_argument("--hdd", metavar="NAME", help="a selection on a hard disk that shares no file with OTHER")
    parser.add_argument("--skip", nargs="+", choices=["family", "architecture", "memory"], default=[])
    parser.add_argument("--new-prompts", action="store_true", help="every image encodes a prompt, so no switch adds it")
    parser.add_argument("--runs", type=int, default=5, help="in each direction")
    parser.add_argument("--slow-runs", type=int, default=3)
    options = parser.parse_args()
    selections = partial(read_selections, options.selections)
    stock, warm = (
        Host(url, options.host, new_prompts=options.new_prompts) for url in (options.stock, options.warmload)
    )
    family, other = selections(options.first), selections(options.other)[0]
    pairs, missed = {"family": family, "architecture": [family[0], other]}, 0
    warm.set(warmload_ram_budget="Automatic")
    try:
        if options.hdd:  # First, while the host may not know its hash.
            missed |= report([hard_disk_switches(warm, selections(options.hdd)[0], other, options.slow_runs)])
        for (case, pair), limit in zip(pairs.items(), _WARM_BARS[options.host], strict=True):
            if case not in options.skip:
                missed |= report(warm_switches(stock, warm, pair, options.runs, limit))
        if "memory" not in options.skip:
            missed |= report_memory(warm, "within the family", family, "Automatic")
            missed |= report_memory(warm, "to another architecture", pairs["architecture"], "Automatic")
            missed |= report_memory(warm, "to another architecture, uncached", pairs["architecture"], "0")
    finally:
        warm.set(warmload_ram_budget="Automatic")
    return missed


if __name__ == "__main__":
    sys.exit(main())
