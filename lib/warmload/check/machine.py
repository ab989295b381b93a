"""The checks of a machine in their order, each within the time and the memory that there is."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from ..common.errors import CheckpointError, ReadStoppedError, first_line, is_out_of_memory
from ..common.units import GIB, MIB, format_bytes
from ..formats.weight_file import WeightFile, format_for
from ..system import heap
from ..system.identity import FileIdentity
from ..system.speed import measure_disk
from ..system.stalls import StalledError, is_drive_error
from ..transfer.buffers import free_idle_buffers
from ..transfer.devices import check_upload_method
from . import loads
from .cold import is_on_a_mount, make_cold
from .findings import FAIL, PASS, SKIPPED, Check, FailedError, Findings, LoadTime, SkippedError
from .memory import free_vram, memory_facts, spare_vram
from .sample import Sample, tensors_near
from .uploads import measure_uploads

DISK, UPLOAD = "Disk", "Upload"

_MAPPING_MAY_CRASH = sys.platform == "win32"  # torch does not notice when Windows refuses a view of a large file.
_MOST_SECONDS = 150
_SECONDS_FOR_A_READ = 6  # Of the sample from the disk, which the checks make five to fifteen times.
_MOST_BYTES = 1 * GIB
_LEAST_BYTES = 16 * MIB
_UPLOAD_BYTES = 256 * MIB
_RUNS = 3
_SECONDS_FOR_RUNS = 2
_TRIED_FILES = 20
_FASTEST_SATA_DRIVE = 600e6
_CACHE_MUST_GAIN = 1.5
# In the file. A server has caches of its own, and the disk test has read the start and the middle.
_PLACE, _OTHER_PLACE = 0.25, 0.75
_WARMLOAD, _SAFETENSORS = "Warmload", "safetensors"

_Loader = Callable[[Sample, loads.Tensors], object]


class MachineCheck:
    """One run of all the checks. It writes no file, and sizes its sample to `ram_bytes` of RAM.

    It reads the first of the `models` that has a sound header. Inside a web UI it maps no file on Windows or on a
    mount, where that can end the process.
    """

    def __init__(self, device: torch.device, models: Sequence[Path], ram_bytes: int, *, is_in_web_ui: bool) -> None:
        self.findings = Findings()
        self._device = device
        self._models = models
        self._ram_bytes = ram_bytes
        self._is_in_web_ui = is_in_web_ui
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._file: WeightFile | None = None
        self._chosen: Sample | None = None

    def steps(self) -> dict[str, Callable[[], str]]:
        """Each says what it has measured, or raises. Direct reads come late, since they empty Windows' cache."""
        steps: dict[str, Callable[[], str]] = {
            "GPU self-check": self._self_check,
            DISK: self._disk,
            UPLOAD: self._upload,
            "Cold load": lambda: self._cold(self._sample(), _WARMLOAD, loads.load),
            "Cached load": partial(self._cached, _WARMLOAD, loads.load),
            "Cached load by safetensors": lambda: self._cached(_SAFETENSORS, self._safetensors()),
        }
        paths: dict[str, Callable[[Sample], str]] = {
            "RAM cache": partial(self._warm, is_locked=False),
            "RAM cache, page-locked": partial(self._warm, is_locked=True),
            "Buffered reads": partial(self._exact, loads.load_buffered),
            "Plain-copy fallback": partial(self._exact, loads.load_by_plain_copies),
            "Direct reads": partial(self._exact, loads.load_direct),
        }
        for name, path in paths.items():
            steps[name] = partial(self._on_sample, path, is_cast=False)
            steps[f"{name}, with a cast"] = partial(self._on_sample, path, is_cast=True)
        return steps | {"Cold load by safetensors": self._cold_safetensors}

    def run(self, on_step: Callable[[str], object] = lambda name: None) -> None:
        self.findings.facts = memory_facts(self._device)
        try:
            for name, step in self.steps().items():
                on_step(name)
                self.findings.checks.append(Check(name, *self._outcome_of(step)))
                free_vram(self._device)
        finally:
            free_idle_buffers()
            heap.trim()

    def stop(self, reason: str) -> None:
        """From any thread. The running check ends at its next read."""
        self.findings.stopped_because = self.findings.stopped_because or reason

    def _before_each_read(self) -> None:
        if time.monotonic() > self._deadline:
            self.stop("The time for the check ran out.")
        if self.findings.stopped_because:
            raise ReadStoppedError

    def _outcome_of(self, step: Callable[[], str]) -> tuple[str, str]:
        try:
            self._before_each_read()
            return PASS, step()
        except ReadStoppedError:
            return SKIPPED, self.findings.stopped_because
        except SkippedError as reason:
            return SKIPPED, str(reason)
        except (FailedError, CheckpointError) as fault:
            return FAIL, str(fault)
        except Exception as error:  # A driver may raise anything, and that is a finding too.
            if is_out_of_memory(error):
                return SKIPPED, "Memory ran out. Close other programs, and try again."
            return FAIL, f"{type(error).__name__} ({first_line(error)})"

    # The device and the disk

    def _require_gpu(self) -> None:
        if self._device.type == "cpu":
            raise SkippedError("Not tested, since no GPU is in use.")

    def _self_check(self) -> str:
        self._require_gpu()
        method = check_upload_method(self._device)
        sentence = f"Loads use {method.explanation}."
        if method.failed_check:
            raise FailedError(sentence)
        if not method.asynchronous:
            raise SkippedError(sentence)
        return sentence

    def _upload(self) -> str:
        self._require_gpu()
        nbytes = min(_UPLOAD_BYTES, *self._room().values())
        speeds = self.findings.upload = measure_uploads(self._device, nbytes, self._before_each_read)
        return "; ".join(f"{way}: {format_bytes(speed)}/s" for way, speed in speeds.items())

    def _disk(self) -> str:
        if not self._models:
            remedy = "" if self._is_in_web_ui else " Name their folder with --models."
            raise SkippedError(f"Not tested, since no model was found.{remedy}")
        self._file = self._first_sound_file()
        path = self._file.identity.path if self._file else self._models[0]
        self.findings.disk = measure_disk(path, self._before_each_read)
        return str(self.findings.disk)

    def _first_sound_file(self) -> WeightFile | None:
        unreadable = []  # Such as one that is still being copied in.
        for path in [path for path in self._models if format_for(path).is_streamed][:_TRIED_FILES]:
            self._before_each_read()
            try:
                file = WeightFile.read(FileIdentity.of(path))
            except StalledError:
                raise
            except CheckpointError as error:
                unreadable += [error] * is_drive_error(error)
            else:
                if tensors_near(file, 0, _MOST_BYTES):
                    return file
        if unreadable:
            raise unreadable[0]
        return None

    # The sample

    def _room(self) -> dict[str, int]:
        """By what limits it. RAM holds a sample in our cache, in the system's, and in part while it is compared."""
        if self._device.type == "cpu":
            room = {"free RAM": self._ram_bytes // 4}
        else:
            room = {"free RAM": self._ram_bytes // 3, "free VRAM": spare_vram(self._device)}
        for memory, nbytes in room.items():
            if nbytes < _LEAST_BYTES:
                raise SkippedError(f"There is too little {memory}. Unload the model, or close other programs.")
        return room

    def _sample(self) -> Sample:
        if self._chosen is not None:
            return self._chosen
        if self._file is None or self.findings.disk is None:
            raise SkippedError("It needs a safetensors or GGUF model that can be read.")
        by_speed = max(_LEAST_BYTES, int(self.findings.disk.one_stream * _SECONDS_FOR_A_READ))
        limits = {"the check itself": _MOST_BYTES, "the disk's speed": by_speed, **self._room()}
        limit = min(limits, key=limits.__getitem__)
        sample = self._sample_at(self._file, _PLACE, limits[limit])
        why = f" The limit is set by {limit}." * (len(sample.tensors) < len(self._file.header.tensors))
        model = f"{self._file.name}, {format_bytes(self._file.identity.size)}, onto {self._device}"
        self.findings.facts = self.findings.facts | {"Model": f"{model}. The loads take {sample}.{why}"}
        self._chosen = sample
        return sample

    def _sample_at(self, file: WeightFile, place: float, nbytes: int) -> Sample:
        if not (tensors := tensors_near(file, place, nbytes)):
            raise SkippedError(f"No tensor of the model fits the {format_bytes(nbytes)} that the check may take.")
        return Sample(file, tensors, self._device, self._before_each_read)

    def _on_sample(self, path: Callable[[Sample], str], *, is_cast: bool) -> str:
        return path(self._sample().with_cast if is_cast else self._sample())

    # Loads

    def _exact(self, loader: _Loader, sample: Sample) -> str:
        loader(sample, tensors := sample.blank())
        return sample.verify(tensors)

    def _timed(self, sample: Sample, state: str, name: str, loader: _Loader, runs: int = _RUNS) -> str:
        seconds: list[float] = []
        tensors: loads.Tensors = {}
        while len(seconds) < runs and sum(seconds) < _SECONDS_FOR_RUNS:
            tensors.clear()
            tensors = sample.blank()
            began = time.perf_counter()
            loader(sample, tensors)
            seconds.append(time.perf_counter() - began)
            compared = sample.verify(tensors)
        self.findings.times.append(LoadTime(state, name, sample.nbytes, statistics.median(seconds)))
        return compared

    def _cold(self, sample: Sample, name: str, loader: _Loader) -> str:
        doubt = make_cold(sample)
        return f"{self._timed(sample, 'cold', name, loader, runs=1)} {doubt}".strip()

    def _cached(self, name: str, loader: _Loader) -> str:
        (sample := self._sample()).read_reference()  # It leaves the bytes in the system's cache.
        compared = self._timed(sample, "cached", name, loader)
        assert self.findings.disk is not None
        speed, of_disk = sample.nbytes / self.findings.times[-1].seconds, self.findings.disk.one_stream
        is_in_doubt = of_disk < _FASTEST_SATA_DRIVE and speed < of_disk * _CACHE_MUST_GAIN
        return compared + " It was hardly faster than the disk, so the system may not have cached it." * is_in_doubt

    def _warm(self, sample: Sample, *, is_locked: bool) -> str:
        with loads.cached_in_ram(sample, is_locked=is_locked) as loader:
            if sample is not self._sample():
                return self._exact(loader, sample)
            return self._timed(sample, "warm", _WARMLOAD + ", page-locked" * is_locked, loader)

    def _safetensors(self) -> _Loader:
        if (sample := self._sample()).file.header.gguf:
            raise SkippedError("safetensors does not read GGUF.")
        if self._is_in_web_ui and (_MAPPING_MAY_CRASH or is_on_a_mount(sample.path)):
            raise SkippedError("Its mapping of the file could end the web UI here. The doctor command does time it.")
        return loads.load_with_safetensors

    def _cold_safetensors(self) -> str:
        loader, first = self._safetensors(), self._sample()
        other = self._sample_at(first.file, _OTHER_PLACE, first.nbytes)
        return f"{self._cold(other, _SAFETENSORS, loader)} It took {other}."
