"""Holds selecting and the finished image to stock's time, with default settings. Both hosts run on this machine.

python benchmarks/never_slower.py STOCK_URL WARMLOAD_URL HOME OTHER [--new NAME...] [--runs N]

Each switch leaves HOME. Repeats go to OTHER. A first load uses up one NAME whose hash neither host knows, such as a
hard link to OTHER, so both such cases need twice --runs of them.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from bars import Bar, report
from warmload.cli.benchmark.baselines import PlainRead
from warmload.system.page_cache import drop_from_page_cache
from web_ui import Drawn, Selection, WebUi

_BAR = 1.05


class Case(NamedTuple):
    title: str
    is_first: bool
    is_cached: bool
    is_warm: bool = False


_CASES = {
    "first-cached": Case("First load, cached by the system", is_first=True, is_cached=True),
    "first-cold": Case("First load, cold", is_first=True, is_cached=False),
    "repeat-cached": Case("Repeat, cached by the system", is_first=False, is_cached=True),
    "repeat-cold": Case("Repeat, cold", is_first=False, is_cached=False),
    "warm": Case("Repeat, warm, and cached for stock", is_first=False, is_cached=True, is_warm=True),
}


def switch(host: WebUi, warm: WebUi, case: Case, home: Selection, target: Selection) -> Drawn:
    if case.is_first and host.entry(target)["sha256"] is not None:
        sys.exit(f"A host already knows the hash of {target.checkpoint}. Give it a name that it has never loaded.")
    files = host.files(target)
    if host is warm and case.is_warm:
        warm.act("preload", target)
    warm.wait_until_quiet()  # Before stock's turn too, which would share the cores and the disk with it.
    if case.is_cached:
        PlainRead(files, 1, direct=False)()
    if host is warm and not case.is_warm:
        warm.act("evict", target)  # Late, so that it is not read ahead again.
    if not case.is_cached:
        drop_from_page_cache(*files)
    began = time.time()
    drawn = host.select_and_draw(target)
    if host is warm and ((source := warm.load_since(began)["source"]) == "ram") != case.is_warm:
        sys.exit(f"{case.title}: {target.checkpoint} came from {source}.")
    host.wait_for_hash(target)
    if host is warm and case.is_first:
        warm.wait_until_quiet()
        warm.act("evict", target)  # Links to one file may share its copy.
    host.select_and_draw(home)  # At once: a file that a host has mapped cannot leave the page cache.
    return drawn


def measure(stock: WebUi, warm: WebUi, case: Case, home: Selection, targets: list[Selection]) -> Bar:
    ours, theirs = [], []
    for number, target in enumerate(targets):
        drawn = {host: switch(host, warm, case, home, target) for host in (stock, warm)[:: -1 if number % 2 else 1]}
        if drawn[stock].pixels != drawn[warm].pixels:
            sys.exit(f"{case.title}: {target.checkpoint} gave another image than in stock.")
        ours.append(drawn[warm].seconds)
        theirs.append(drawn[stock].seconds)
        print(f"  {target.checkpoint}: {ours[-1]:.2f} s, stock {theirs[-1]:.2f} s", flush=True)
    return Bar(case.title, ours, "stock", theirs, _BAR)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stock")
    parser.add_argument("warmload")
    parser.add_argument("home", type=Selection)
    parser.add_argument("other", type=Selection)
    parser.add_argument("--new", nargs="+", type=Selection, default=[], metavar="NAME")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    parser.add_argument("--runs", type=int, default=6)
    options = parser.parse_args()
    cases = [_CASES[name] for name in options.cases]
    if len(options.new) < (needed := options.runs * sum(case.is_first for case in cases)):
        parser.error(f"The first loads need {needed} names in --new.")
    stock, warm, new = WebUi(options.stock), WebUi(options.warmload), iter(options.new)
    for host in stock, warm:
        host.wait_for_first_model()
        host.post("/sdapi/v1/refresh-checkpoints")
        for selection in options.other, options.home:
            host.select_and_draw(selection)
            host.wait_for_hash(selection)

    def bars() -> Iterator[Bar]:
        for case in cases:
            targets = [next(new) if case.is_first else options.other for _ in range(options.runs)]
            yield measure(stock, warm, case, options.home, targets)

    return report(bars())


if __name__ == "__main__":
    sys.exit(main())
