"""Loads ten times the bytes, and ten times the tensors: the time may grow 11 times, and the buffers not at all.

python benchmarks/scaling.py SCRATCH [--device cuda]
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import safetensors.torch
import torch

from bars import Bar, report
from warmload.cli.benchmark.cases import CACHED, COLD, WARMLOAD, Benchmark, Case
from warmload.common.units import MIB
from warmload.transfer.spans import BUFFER_BYTES
from warmload.transfer.transfer import Transfer

_BYTES = 400 * MIB  # Enough to reach the full depth of reads.
_TENSORS = 1000


def generated(folder: Path, nbytes: int, count: int, device: torch.device) -> Benchmark:
    path, values = folder / f"{nbytes}-{count}.safetensors", torch.rand(nbytes // count // 2).half()
    safetensors.torch.save_file({f"layers.{index}.weight": values + index for index in range(count)}, path)
    benchmark = Benchmark(path, device, None)
    benchmark.expect_safetensors_result()
    return benchmark


def run_once(benchmark: Benchmark, case: Case) -> int:
    """Returns the bytes of the buffers that the load took."""
    with patch.object(Transfer, "new_buffer", autospec=True, side_effect=Transfer.new_buffer) as new_buffer:
        benchmark.measure([case], 1)
    return new_buffer.call_count * BUFFER_BYTES


def measure(files: dict[str, Benchmark], runs: int, buffers: dict[str, int]) -> Iterator[Bar]:
    base, *larger = files
    for state in (COLD, CACHED):
        cases = {name: next(c for c in file.cases(state) if c.loader == WARMLOAD) for name, file in files.items()}
        for name in list(files) * runs:
            buffers[name] = max(buffers.get(name, 0), run_once(files[name], cases[name]))
        yield from (Bar(f"{name}, {state}", cases[name].seconds, base, cases[base].seconds, 11) for name in larger)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="a folder on a fast local disk, with 5 GB free")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--runs", type=int, default=9)
    options = parser.parse_args()
    sizes = {
        f"{_TENSORS:,} tensors in {_BYTES // MIB} MiB": (_BYTES, _TENSORS),
        "Ten times the bytes": (10 * _BYTES, _TENSORS),
        "Ten times the tensors": (_BYTES, 10 * _TENSORS),
    }
    buffers: dict[str, int] = {}
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        files = {name: generated(Path(scratch), *size, options.device) for name, size in sizes.items()}
        status = report(measure(files, options.runs, buffers))
    for name, nbytes in buffers.items():
        print(f"{name}: at most {nbytes // MIB} MiB of buffers")
    return int(status or max(buffers.values()) > next(iter(buffers.values())))


if __name__ == "__main__":
    sys.exit(main())
