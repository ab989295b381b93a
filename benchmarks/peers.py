"""Times Warmload beside plain reads and other loaders. Each puts a file, less its EMA weights, into fp16 tensors.

python run.py peers FILE... [--hdd FOLDER] [--nas FOLDER] [--device cuda] [--alone]

A quantised file goes in as it is stored.
The folders hold the same files under the same names. flashpack's copy of a file is written beside it, and removed.
The other loaders need Linux. Without them, it runs on any system and only prints its bars.
"""

import argparse
import platform
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from operator import attrgetter
from pathlib import Path

import torch

from bars import PeakMemory, check_extra_memory, noting_own_growth, report
from peer_loaders import FLASHPACK, GGUF_READER, MMAP, PREAD, packed_beside, settings_for
from peer_results import (
    CACHED,
    HDD,
    LOCAL,
    MEAN_BAR,
    NAS,
    NOT_LOCKED,
    OURS,
    PLAIN_READ,
    STORAGES,
    WARM,
    Result,
    bars_for,
    write_results,
)
from warmload import CheckpointError, WarmCache
from warmload.cli.benchmark import cases
from warmload.cli.benchmark.cases import (
    PLAIN_COPY,
    SAFETENSORS,
    WARMLOAD,
    WARMLOAD_FILLING,
    Benchmark,
    Case,
    WrongResultError,
)
from warmload.formats.foreign import is_gguf
from warmload.formats.shards import find_model, header_of
from warmload.formats.weight_file import WeightFile
from warmload.transfer.buffers import free_idle_buffers
from warmload.transfer.threads import CORES

_PACKAGES = ("torch", "safetensors", "fastsafetensors", "runai-model-streamer", "flashpack", "instanttensor", "gguf")
_FAST_TRIALS = 3
_WORK_ON_ANY_STORAGE = (WARMLOAD, WARMLOAD_FILLING, SAFETENSORS, MMAP, PREAD, GGUF_READER, NOT_LOCKED)
_SLOW_FINALISTS = 2

Contenders = dict[str, dict[str, Case]]  # By loader, then by setting.


class Contest:
    """A loader's best setting for a storage is found on the first file, in runs that are not reported.

    On slow storage, later files meet only the peers that were fastest with the first.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self.gaps: list[str] = []
        self._options = options
        self._best: dict[tuple[str, str], str] = {}
        self._outrun: dict[str, list[str]] = {}  # By storage.

    def results_for(self, path: Path) -> Iterator[Result]:
        check_extra_memory(self._extra_memory_for(path))
        options, checksums = self._options, self._checksums_of(path)
        places = {LOCAL: path, CACHED: path, WARM: path}
        places |= {kind: folder / path.name for kind in (NAS, HDD) if (folder := getattr(options, kind))}
        with ExitStack() as packed_files:
            for storage in filter(options.only.__contains__, places):
                benchmark = self._benchmark_of(places[storage])
                benchmark.checksums = checksums
                contenders = self._own_cases(storage, benchmark)
                if storage != WARM and not options.alone:
                    contenders |= self._peers_cases(storage, benchmark, path, packed_files)
                yield from self._race(path.stem, storage, contenders, benchmark)
                del benchmark, contenders  # RAM may not hold two.

    def _benchmark_of(self, path: Path) -> Benchmark:
        return Benchmark(path, self._options.device, _precision_for(path), drop_ema=True)

    def _extra_memory_for(self, path: Path) -> int:
        benchmark = self._benchmark_of(path)
        cache = WarmCache(benchmark.file.size)
        free_idle_buffers()
        with PeakMemory() as peak:
            benchmark.load(cache)
        return peak.growth - cache.held_bytes

    def _checksums_of(self, path: Path) -> list[int] | None:
        benchmark = self._benchmark_of(path)
        if not is_gguf(path.name):
            benchmark.expect_safetensors_result()
        elif not self._options.alone:
            (reader,) = settings_for(self._options.device, is_gguf=True)
            run = partial(reader, path, benchmark.tensors, self._options.device)
            benchmark.measure([Case(cases.WARM, GGUF_READER, run)], 1)
        return benchmark.checksums

    def _own_cases(self, storage: str, benchmark: Benchmark) -> Contenders:
        contenders: Contenders = defaultdict(dict)
        for case in benchmark.cases(_state_on(storage)):
            if case.fills_tensors and (case.loader != SAFETENSORS or storage == CACHED):
                contenders[case.loader][""] = case
            elif not case.fills_tensors and case.state == cases.COLD:
                contenders[PLAIN_READ][case.loader] = replace(case, loader=PLAIN_READ)
        if PLAIN_COPY in contenders and self._options.device.type == "cuda":
            pinned = torch.zeros(benchmark.nbytes, dtype=torch.uint8, pin_memory=True)
            upload = partial(pinned.to(self._options.device).copy_, pinned, non_blocking=True)
            contenders[PLAIN_COPY] = {"one pinned upload": Case(cases.WARM, PLAIN_COPY, upload, fills_tensors=False)}
            (cache := WarmCache(benchmark.nbytes)).may_pin = False
            contenders[NOT_LOCKED][""] = Case(cases.WARM, NOT_LOCKED, partial(benchmark.load, cache))
            benchmark.load(cache)
        self.gaps += [f"{benchmark.file.path.stem}, {reason}" for reason in benchmark.skipped]
        return contenders

    def _peers_cases(self, storage: str, benchmark: Benchmark, local: Path, packed_files: ExitStack) -> Contenders:
        contenders: Contenders = defaultdict(dict)
        path, device = benchmark.paths[0], self._options.device
        for setting in settings_for(device, is_gguf=is_gguf(path.name)):
            if setting.loader in self._outrun.get(storage, ()):
                continue
            own = []
            if setting.loader == FLASHPACK:  # The local copy comes first, since `path` may be in a view of its folder.
                packed_files.enter_context(packed_beside(local, list(benchmark.tensors)))
                own = [packed_files.enter_context(packed_beside(path, list(benchmark.tensors)))]
            run = partial(setting, own[0] if own else path, benchmark.tensors, device)
            contenders[setting.loader][setting.label] = Case(_state_on(storage), setting.loader, run, own_files=own)
        return contenders

    def _race(self, file: str, storage: str, contenders: Contenders, benchmark: Benchmark) -> Iterator[Result]:
        chosen = {name: self._choose(storage, name, ways, benchmark) for name, ways in contenders.items()}
        self.gaps += [f"{file}, {storage}: {name} failed in every setting" for name in chosen if chosen[name] is None]
        entrants = [replace(contenders[name][label], seconds=[]) for name, label in chosen.items() if label is not None]
        growths: dict[str, list[int]] = defaultdict(list)

        def watching(case: Case) -> AbstractContextManager[None]:
            if self._options.alone:
                return nullcontext()
            if not growths[case.loader]:
                free_idle_buffers()  # Those that Warmload keeps between loads count too.
            return noting_own_growth(growths[case.loader])

        runs = {HDD: self._options.hdd_runs, NAS: self._options.nas_runs}.get(storage, self._options.runs)
        # Allocating and freeing a whole cache disturbs the short runs beside it.
        apart = [case for case in entrants if storage in (LOCAL, CACHED) and case.loader == WARMLOAD_FILLING]
        for heat in ([case for case in entrants if case not in apart], apart):
            benchmark.measure(heat, runs, watching)
        peers = sorted((case for case in entrants if case.loader not in (*OURS, PLAIN_READ)), key=attrgetter("median"))
        if storage in (HDD, NAS):
            self._outrun.setdefault(storage, [case.loader for case in peers[_SLOW_FINALISTS:]])
        for case in entrants:
            peak = max(growths[case.loader], default=0)
            yield Result(file, storage, case.loader, chosen[case.loader] or "", case.seconds, peak)

    def _choose(self, storage: str, loader: str, ways: dict[str, Case], benchmark: Benchmark) -> str | None:
        if len(ways) == 1 and loader in _WORK_ON_ANY_STORAGE:
            return next(iter(ways))
        if (storage, loader) not in self._best:
            medians = {}
            for label, case in ways.items():
                try:
                    benchmark.measure([case], 1 if storage in (HDD, NAS) else _FAST_TRIALS)
                    medians[label] = case.median
                except WrongResultError:
                    raise
                except Exception as error:  # A setting may need a driver or a file system that is not here.
                    print(f"Skipped {loader} ({label}) on {storage}: {error!r}", file=sys.stderr)
            if medians:
                self._best[storage, loader] = min(medians, key=medians.__getitem__)
        return self._best.get((storage, loader))


def _precision_for(path: Path) -> torch.dtype | None:
    return None if is_gguf(path.name) or WeightFile.read(find_model(path)).contents.quantisation else torch.float16


def _is_cast(path: Path) -> bool:
    tensors, precision = header_of(find_model(path)).tensors.values(), _precision_for(path)
    return precision is not None and max(tensors, key=attrgetter("nbytes")).dtype != precision


def _state_on(storage: str) -> str:
    return {CACHED: cases.CACHED, WARM: cases.WARM}.get(storage, cases.COLD)


def describe_machine(device: torch.device) -> dict[str, str]:
    machine = {"system": platform.platform(), "cores": str(CORES), "python": platform.python_version()}
    machine["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            machine[package] = version(package)
    return machine


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="on a fast local disk, the smallest first")
    parser.add_argument("--hdd", type=Path, metavar="FOLDER", help="on a hard disk")
    parser.add_argument("--nas", type=Path, metavar="FOLDER", help="on a network volume")
    parser.add_argument("--modelled", action="store_true", help="label those two as models")
    parser.add_argument("--device", type=torch.device, default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--alone", action="store_true", help="without the other loaders, which need not be installed")
    parser.add_argument("--only", nargs="+", choices=STORAGES, default=STORAGES)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--nas-runs", type=int, default=3)
    parser.add_argument("--hdd-runs", type=int, default=3)
    parser.add_argument("--output", type=Path, default="peer-results", help="for the table, the JSON and the chart")
    options = parser.parse_args()
    try:  # A bad last file must not cost the time spent on the others.
        for path in options.files:
            for folder in filter(None, (path.parent, options.hdd, options.nas)):
                header_of(find_model(folder / path.name))
    except CheckpointError as error:
        parser.error(str(error))
    return options


def main() -> int:
    options = parse_arguments()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        print("Skipped: torch finds no CUDA or ROCm GPU.")
        return 0
    model = "modelled " * options.modelled
    titles = {HDD: f"{model}hard disk", NAS: f"{model}network volume", LOCAL: "local disk, cold"}
    titles |= {CACHED: "cached by the system", WARM: "warm"}
    contest, status = Contest(options), 0
    results: list[Result] = []
    for path in options.files:
        found = list(contest.results_for(path))
        bars = list(bars_for(found, titles, on_gpu=options.device.type == "cuda", is_cast=_is_cast(path)))
        status |= report(bar for bar, _ in bars)
        if ratios := [bar.ratio for bar, is_in_mean in bars if is_in_mean]:
            mean = statistics.geometric_mean(ratios)
            print(f"{path.stem}: the geometric mean of {len(ratios)} ratios to peers is {mean:.2f} (bar: {MEAN_BAR})")
            status |= mean > MEAN_BAR
        results += found
        if results and not options.alone:
            write_results(results, contest.gaps, titles, describe_machine(options.device), options.output)
    for gap in contest.gaps:
        print(f"Not run: {gap}.")
    return int(status or bool(contest.gaps))


if __name__ == "__main__":
    sys.exit(main())
