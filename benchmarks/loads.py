"""Holds the loader to its bars. Each is a ratio of medians within this run.

python benchmarks/loads.py FILE [--hdd FILE] [--nas FILE] [--device cuda]
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from bars import Bar, PeakMemory, report
from warmload import WarmCache
from warmload.bench.cases import (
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
from warmload.load import Load
from warmload.timing.recorder import Recorder
from warmload.units import MIB


def compare(benchmark: Benchmark, label: str, state: str, baselines: list[str], limit: float, runs: int) -> list[Bar]:
    """Against the fastest of `baselines`. The load that also fills the cache is shown without a bar."""
    cases = {c.loader: c for c in benchmark.cases(state) if c.loader in (WARMLOAD, WARMLOAD_FILLING, *baselines)}
    benchmark.measure(list(cases.values()), runs)
    baseline = min((cases[name] for name in baselines if name in cases), key=lambda case: case.median)
    bars = [Bar(label, cases[WARMLOAD].seconds, baseline.loader, baseline.seconds, limit)]
    if WARMLOAD_FILLING in cases:
        filling = cases[WARMLOAD_FILLING].seconds
        bars.append(Bar(f"{label}, filling the cache", filling, baseline.loader, baseline.seconds, None))
    return bars


def extra_memory(benchmark: Benchmark) -> int:
    for tensor in benchmark.tensors.values():
        tensor.zero_()
    cache = WarmCache(benchmark.file.size)
    with PeakMemory() as peak:
        Load(benchmark.file, Recorder(""), cache).fill(benchmark.tensors)
    return peak.growth - cache.held_bytes


def measure(options: argparse.Namespace) -> Iterator[Bar]:
    local = Benchmark(options.file, options.device, None)
    print(f"RAM beyond the model and the cache: {(extra := extra_memory(local)) / MIB:.0f} MiB (bar: 512)")
    if extra > 512 * MIB:
        sys.exit("The memory bar is missed.")
    yield from compare(local, "Cold, local disk", COLD, [plain_read_name(4, True)], 1.25, options.runs)
    yield from compare(local, "Cached by the system", CACHED, [SAFETENSORS], 1.2, options.runs)
    yield from compare(local, "Warm", WARM, [PLAIN_COPY], 1.5, options.runs)
    del local
    if options.nas:
        four_threads = [plain_read_name(4, False), plain_read_name(4, True)]
        nas = Benchmark(options.nas, options.device, None)
        yield from compare(nas, "Cold, network volume", COLD, four_threads, 1.10, options.slow_runs)
        yield from compare(nas, "Cached, network volume", CACHED, [SAFETENSORS], 1.2, options.runs)
        del nas
    if options.hdd:
        hdd = Benchmark(options.hdd, options.device, None)
        yield from compare(hdd, "Cold, hard disk", COLD, [plain_read_name(1, False)], 1.05, options.slow_runs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="a checkpoint on a fast local disk")
    parser.add_argument("--hdd", type=Path, help="a checkpoint on a hard disk")
    parser.add_argument("--nas", type=Path, help="a checkpoint on a network volume")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--slow-runs", type=int, default=3)
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        print("Skipped: torch finds no CUDA or ROCm card.")
        return 0
    return report(measure(options))


if __name__ == "__main__":
    sys.exit(main())
