"""Runs the cases of a benchmark in turns, and checks each load's result."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from ...formats.contents import used_names
from ...formats.shards import find_model, header_of
from ...loader.load import Load
from ...store.budget import cache_budget
from ...store.ram import RamStore
from ...store.staged.checksums import word_sum
from ...system import page_cache
from ...system.memory import measure_memory
from ...system.raw import as_memoryview, flat_bytes
from ...timing.recorder import Recorder
from ...transfer.devices import make_writer
from . import baselines

COLD, CACHED, WARM = "cold", "cached", "warm"
STATES = (COLD, CACHED, WARM)
WARMLOAD, SAFETENSORS = "Warmload", "safetensors"
WARMLOAD_FILLING = "Warmload, filling its cache"
PLAIN_COPY = "plain copy"


class WrongResultError(Exception):
    """Two loaders disagree about a file's values."""


@dataclass
class Case:
    """One loader in one state of the caches, with the times of its runs."""

    state: str
    loader: str
    run: Callable[[], object]
    fills_tensors: bool = True
    own_files: Sequence[Path] = ()  # Of a loader that has a format of its own.
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def plain_read_name(threads: int, direct: bool) -> str:
    kind = "plain direct read" if direct else "plain read"
    return f"{kind}, {threads} threads" if threads > 1 else f"{kind}, 1 thread"


class Benchmark:
    """Times loaders that each put one file into the same existing tensors, as a switch does."""

    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype | None, *, drop_ema: bool = False) -> None:
        self.file = find_model(path)
        self.paths = [file.path for file in self.file.files]
        self.skipped: list[str] = []
        self._device = device
        header = header_of(self.file)
        self._stored = [header.tensors[name] for name in (used_names(header.tensors) if drop_ema else header.tensors)]
        if header.gguf and dtype is not None:
            self.skipped.append("the cast: a GGUF file is loaded as it is stored")
            dtype = None
        self.tensors = {tensor.name: tensor.empty(device, dtype) for tensor in self._stored}
        self._clear()  # Untouched tensors would pass for free RAM.
        self.checksums: list[int] | None = None  # What each load must give. The first one sets it.
        if refusal := None if header.gguf else baselines.safetensors_refusal(self.paths):
            self.skipped.append(f"safetensors: it refuses this file ({refusal})")
        self._safetensors_reads_it = not header.gguf and refusal is None
        make_writer(device)  # The self-check is no part of a timed load.

    def cases(self, state: str) -> list[Case]:
        paths = self.paths
        if state == WARM:
            return self._warm_cases()
        if state == COLD and not page_cache.CAN_DROP_FROM_PAGE_CACHE:
            self.skipped.append("cold: this system cannot drop one file from its cache")
            return []
        reads = [(1, False), (4, False)]
        if state == COLD and page_cache.supports_direct_reads(paths[0]):
            reads.append((4, True))
        cases = [Case(state, WARMLOAD, partial(self.load, None))]
        if self._safetensors_reads_it:
            cases.append(Case(state, SAFETENSORS, partial(baselines.load_with_safetensors, paths, self.tensors)))
        if self._ram_holds(1):
            cases.append(Case(state, WARMLOAD_FILLING, lambda: self.load(RamStore(self.nbytes))))
        else:
            self.skipped.append(f"{state}, filling the cache: RAM does not hold it")
        for threads, direct in reads:
            read = baselines.PlainRead(paths, threads, direct=direct, only=self._stored)
            cases.append(Case(state, plain_read_name(threads, direct), read, fills_tensors=False))
        return cases

    def measure(
        self, cases: list[Case], runs: int, watching: Callable[[Case], AbstractContextManager[object]] = nullcontext
    ) -> None:
        order = random.Random(0)  # A run disturbs the next, so no case always follows the same one.
        turns = [case for _ in range(runs) for case in order.sample(cases, len(cases))]
        bar = tqdm(turns, unit="run", leave=False)
        for case in bar:
            bar.set_description(f"{case.state}: {case.loader}")
            if case.fills_tensors:
                self._clear()  # A loader that wrote nothing must not pass on the last one's result.
            if case.state == COLD:
                gc.collect()  # The system keeps the pages of a file that is still mapped.
                page_cache.drop_from_page_cache(*self.paths, *case.own_files)
            elif case.state == CACHED:
                baselines.PlainRead(case.own_files or self.paths, 1, direct=False)()
            self._synchronize()
            with watching(case):
                began = time.perf_counter()
                case.run()
                self._synchronize()
                case.seconds.append(time.perf_counter() - began)
            if case.fills_tensors:
                self._verify(case)

    def expect_safetensors_result(self) -> None:
        self.measure([Case(WARM, SAFETENSORS, partial(baselines.load_with_safetensors, self.paths, self.tensors))], 1)

    def _clear(self) -> None:
        for tensor in self.tensors.values():
            tensor.zero_()

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.dtype.itemsize for tensor in self.tensors.values())

    def _ram_holds(self, copies: int) -> bool:
        wanted = copies * self.nbytes
        return cache_budget(measure_memory(), chosen_bytes=wanted) == wanted

    def _warm_cases(self) -> list[Case]:
        if not self._ram_holds(2):
            self.skipped.append("warm: RAM does not hold the cache beside a copy to compare it with")
            return []
        cache = RamStore(self.nbytes)
        self.load(cache)
        copies = {name: self._host_copy(tensor) for name, tensor in self.tensors.items()}
        return [
            Case(WARM, WARMLOAD, partial(self.load, cache)),
            Case(WARM, PLAIN_COPY, partial(baselines.copy_tensors, copies, self.tensors)),
        ]

    def _host_copy(self, tensor: Tensor) -> Tensor:
        return tensor.cpu().pin_memory() if tensor.is_cuda else tensor.to("cpu", copy=True)

    def load(self, cache: RamStore | None) -> None:
        Load(find_model(self.file.path), Recorder(self.file.path.name), cache).fill(self.tensors)

    def _synchronize(self) -> None:
        if self._device.type == "mps":
            torch.mps.synchronize()
        elif self._device.type in ("cuda", "xpu"):
            getattr(torch, self._device.type).synchronize(self._device)

    def _verify(self, case: Case) -> None:
        checksums = [word_sum(as_memoryview(flat_bytes(tensor.cpu())), 0) for tensor in self.tensors.values()]
        if self.checksums not in (None, checksums):
            raise WrongResultError(f"{case.loader} ({case.state}) gave other values than the run before it.")
        self.checksums = checksums
