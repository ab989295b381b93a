"""Holds the loader to the bars that need no other loader, on any system. Each is a ratio of medians within this run.

python benchmarks/loads.py FILE [--hdd FILE] [--nas FILE] [--device cuda]
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from bars import Bar, PeakMemory, check_extra_memory, report
from warmload import WarmCache
from warmload.cli.benchmark.cases import (
    CACHED,
    COLD,
    PLAIN_COPY,
    SAFETENSORS,
    WARM,
    WARMLOAD,
    WARMLOAD_FILLING,
    Benchmark,
    plain_read_name,
)
from warmload.loader.load import Load
from warmload.timing.recorder import Recorder


def compare(
    benchmark: Benchmark,
    label: str,
    state: str,
    baselines: list[str],
    limit: float | None,
    runs: int,
    loader: str = WARMLOAD,
) -> Bar:
    """Against the fastest of `baselines`."""
    cases = {case.loader: case for case in benchmark.cases(state) if case.loader in (loader, *baselines)}
    benchmark.measure(list(cases.values()), runs)
    baseline = min((cases[name] for name in baselines if name in cases), key=lambda case: case.median)
    return Bar(label, cases[loader].seconds, baseline.loader, baseline.seconds, limit)


def extra_memory(benchmark: Benchmark) -> int:
    cache = WarmCache(benchmark.file.size)
    with PeakMemory() as peak:
        Load(benchmark.file, Recorder(""), cache).fill(benchmark.tensors)
    return peak.growth - cache.held_bytes


def measure(options: argparse.Namespace) -> Iterator[Bar]:
    local = Benchmark(options.file, options.device, None)
    check_extra_memory(extra_memory(local))
    yield compare(local, "Cold, local disk", COLD, [plain_read_name(4, True)], 1.15, options.runs)
    yield compare(local, "Cached by the system", CACHED, [SAFETENSORS], 1.2, options.runs)
    yield compare(local, "Warm", WARM, [PLAIN_COPY], 1.25, options.runs)
    # Apart from the others, since allocating and freeing a whole cache disturbs the runs beside it.
    filling = partial(compare, limit=None, runs=options.slow_runs, loader=WARMLOAD_FILLING)
    yield filling(local, "Cold, local disk, filling the cache", COLD, [plain_read_name(4, True)])
    yield filling(local, "Cached by the system, filling the cache", CACHED, [SAFETENSORS])
    del local
    for path, storage, baselines, limit in (
        (options.nas, "network volume", [plain_read_name(4, False), plain_read_name(4, True)], 1.10),
        (options.hdd, "hard disk", [plain_read_name(1, False)], 1.05),
    ):
        if path is not None:
            slow = Benchmark(path, options.device, None)
            yield compare(slow, f"Cold, {storage}", COLD, baselines, limit, options.slow_runs)
            yield filling(slow, f"Cold, {storage}, filling the cache", COLD, baselines)
            del slow


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="a checkpoint on a fast local disk")
    parser.add_argument("--hdd", type=Path, help="a checkpoint on a hard disk")
    parser.add_argument("--nas", type=Path, help="a checkpoint on a network volume")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--slow-runs", type=int, default=3)
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        print("Skipped: torch finds no CUDA or ROCm GPU.")
        return 0
    return report(measure(options))


if __name__ == "__main__":
    sys.exit(main())
