"""Holds staged copies, shards and the converter to their bars. Each is a ratio of medians within this run.

python benchmarks/storage.py SCRATCH [--stage FILE]... [--shards FOLDER]... [--convert FILE] [--slices FOLDER]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch

from bars import Bar, PeakMemory, report
from warmload import Staging, load_file
from warmload.cli.benchmark.baselines import PlainRead
from warmload.cli.benchmark.cases import COLD, WARMLOAD, Benchmark, plain_read_name
from warmload.common.units import GIB, MIB
from warmload.convert.plan import plan_conversion
from warmload.convert.run import convert
from warmload.convert.source import open_source
from warmload.formats.contents import used_names
from warmload.formats.shards import find_model, header_of
from warmload.loader.load import Load
from warmload.system.page_cache import drop_from_page_cache
from warmload.system.raw import flat_bytes
from warmload.timing.recorder import Recorder

_PLAIN_READS = ((1, False), (4, False), (4, True))

Times = dict[str, list[float]]


def in_turns(cases: Mapping[str, Callable[[], object]], runs: int, before: Callable[[str], object]) -> Times:
    times: Times = {name: [] for name in cases}
    for name in list(cases) * runs:
        before(name)
        began = time.perf_counter()
        cases[name]()
        times[name].append(time.perf_counter() - began)
    return times


def require_same(found: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> None:
    if found.keys() != expected.keys() or not all(
        torch.equal(flat_bytes(found[name]), flat_bytes(expected[name])) for name in found
    ):
        sys.exit("A result is wrong.")


def staged(path: Path, scratch: Path, runs: int, slow_runs: int) -> Iterator[Bar]:
    """Each load has a new Staging and a cold system cache, as after a restart."""
    header, folder = header_of(find_model(path)), scratch / "staging"
    tensors = {name: header.tensors[name].empty("cpu", torch.float16).zero_() for name in used_names(header.tensors)}
    stagings: list[Staging] = []

    def load(source: str, *, stages: bool = True) -> None:
        stagings.extend([Staging(folder, 10**12)] * stages)
        Load(find_model(path), recorder := Recorder(""), staging=stagings[-1] if stages else None).fill(tensors)
        if recorder.source != source:
            sys.exit(f"The load came from {recorder.source}. {stagings[0].problem or ''}")

    def start_cold(case: str) -> None:
        for staging in stagings:
            staging.wait()
        if case == "on":
            shutil.rmtree(folder, ignore_errors=True)
        drop_from_page_cache(path, *folder.glob("*.safetensors"))
        for tensor in tensors.values():
            tensor.zero_()

    first = in_turns({"off": partial(load, "disk", stages=False), "on": partial(load, "disk")}, slow_runs, start_cold)
    yield Bar(f"First load of {path.name}, staging on", first["on"], "staging off", first["off"], 1.05)
    expected = {name: tensor.clone() for name, tensor in tensors.items()}
    start_cold("")
    copies = list(folder.glob("*.safetensors"))
    reads = {plain_read_name(*way): PlainRead(copies, way[0], direct=way[1]) for way in _PLAIN_READS}
    trials = in_turns(
        reads, 3, start_cold
    )  # Apart, since freeing what buffered reads have cached disturbs the next case.
    fastest = min(reads, key=lambda name: sorted(trials[name])[1])
    later = in_turns({fastest: reads[fastest], "staged": partial(load, "staged")}, runs, start_cold)
    require_same(tensors, expected)
    yield Bar("From its staged copy", later["staged"], "the original", first["off"], 1 / 15)
    yield Bar("From its staged copy", later["staged"], f"{fastest}, of the copy", later[fastest], 1.25)


def sharded(folder: Path, runs: int) -> Bar:
    """Against the fastest plain read."""
    benchmark = Benchmark(folder, torch.device("cpu"), None)
    cases = benchmark.cases(COLD)
    ours = next(case for case in cases if case.loader == WARMLOAD)
    reads = [case for case in cases if not case.fills_tensors]
    benchmark.measure([ours, *reads], runs)
    fastest = min(reads, key=lambda case: case.median)
    return Bar(f"Shards in {folder.parent.name}/{folder.name}", ours.seconds, fastest.loader, fastest.seconds, 1.15)


def converted(path: Path, scratch: Path, runs: int) -> Iterator[Bar]:
    """The command as a whole, with Python's start. Like the copy, it ends when the file is on the disk."""
    output, peaks = scratch / "output.safetensors", [0]

    def copy() -> None:
        with Path(shutil.copyfile(path, output)).open("ab") as file:
            os.fsync(file.fileno())

    def command(*flags: str) -> None:
        process = subprocess.Popen(
            [sys.executable, "-m", "warmload", "convert", path, output, *flags], stdout=sys.stderr
        )
        with PeakMemory(process.pid) as memory:
            status = process.wait()
        if status:
            sys.exit("The conversion failed.")
        peaks.append(memory.peak)

    def start_cold(case: str) -> None:
        output.unlink(missing_ok=True)
        drop_from_page_cache(path)

    cases = {"as it is": partial(command), "to fp16 without EMA": partial(command, "--dtype", "fp16", "--drop-ema")}
    times = in_turns({"copy": copy, **cases}, runs, start_cold)
    output.unlink()
    yield from (Bar(f"Converting {path.name} {name}", times[name], "copying it", times["copy"], 1.5) for name in cases)
    print(f"Peak RAM of a conversion, with Python and torch: {max(peaks) / MIB:.0f} MiB (bar: 1024)")
    if max(peaks) > GIB:
        sys.exit("The memory bar is missed.")


def merged(folder: Path, scratch: Path, runs: int) -> Bar:
    from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

    ours, theirs, source = scratch / "merged.safetensors", scratch / "consolidated", open_source(folder)

    def consolidate() -> None:
        theirs.mkdir()
        consolidate_safetensors_files(str(folder), str(theirs), dict.fromkeys(source.tensors, 1), os.cpu_count() or 1)
        drop_from_page_cache(*theirs.iterdir())  # It writes them out, as ours does.

    def start_cold(case: str) -> None:
        drop_from_page_cache(*(file.path for file in source.file.files))
        ours.unlink(missing_ok=True) if case == "ours" else shutil.rmtree(theirs, ignore_errors=True)

    cases = {"ours": lambda: convert(plan_conversion(open_source(folder, ranks=2)), ours), "theirs": consolidate}
    times = in_turns(cases, runs, start_cold)
    require_same(load_file(ours), load_file(theirs))
    return Bar("Merging per-rank slices", times["ours"], "PyTorch's consolidation", times["theirs"], None)


def measure(options: argparse.Namespace, scratch: Path) -> Iterator[Bar]:
    for path in options.stage:
        yield from staged(path, scratch, options.runs, options.slow_runs)
    for folder in options.shards:
        yield sharded(folder, options.slow_runs)
    if options.convert:
        yield from converted(options.convert, scratch, options.slow_runs)
    if options.slices:
        yield merged(options.slices, scratch, options.slow_runs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="a folder on a fast local disk")
    parser.add_argument("--stage", type=Path, action="append", default=[], help="a checkpoint on slow storage")
    parser.add_argument("--shards", type=Path, action="append", default=[], help="a sharded model on slow storage")
    parser.add_argument("--convert", type=Path, help="a full fp32 checkpoint on the local disk")
    parser.add_argument("--slices", type=Path, help="a save of torch.distributed.checkpoint on the local disk")
    parser.add_argument("--runs", type=int, default=11)
    parser.add_argument("--slow-runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        return report(measure(options, Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
