"""What the checks for broken downloads add to a load from the page cache, and to a warm one.

python benchmarks/checks.py FILE [--dtype fp32]
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import patch

import torch

from bars import Bar, report
from warmload.cli.benchmark.cases import CACHED, WARM, WARMLOAD, Benchmark, Case
from warmload.formats import holes, integrity
from warmload.formats.dtypes import parse_dtype


def unchecked(load: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        with (
            patch.object(holes.ZeroScanner, "scan", lambda *arguments: None),
            patch.object(integrity, "_first_hole", lambda *arguments: None),
        ):
            load()

    return run


def measure(benchmark: Benchmark, runs: int) -> Iterator[Bar]:
    # A warm load runs none of the checks, so its ratio shows this machine's noise.
    for state, label, limit in ((CACHED, "From the page cache", 1.03), (WARM, "Warm", None)):
        checked = next(case for case in benchmark.cases(state) if case.loader == WARMLOAD)
        baseline = Case(state, "without the checks", unchecked(checked.run))
        benchmark.measure([checked, baseline], runs)
        yield Bar(label, checked.seconds, baseline.loader, baseline.seconds, limit)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--dtype", type=parse_dtype)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--runs", type=int, default=41)
    options = parser.parse_args()
    return report(measure(Benchmark(options.file, options.device, options.dtype), options.runs))


if __name__ == "__main__":
    sys.exit(main())
