"""Other loaders, each putting a file into existing tensors, with the settings that its docs offer for speed."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import safetensors
import torch
from torch import Tensor

from warmload.common.units import MIB

Tensors = Mapping[str, Tensor]

MMAP, PREAD = "safetensors, mmap", "safetensors, pread"
FLASHPACK = "flashpack (own format)"
GGUF_READER = "gguf's reader"


@dataclass(frozen=True)
class Setting:
    """One way to run a loader. Of those that share a `loader`, the fastest on each storage is reported."""

    loader: str
    label: str
    load: Callable[[Path, Tensors, torch.device], None]
    environment: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, path: Path, tensors: Tensors, device: torch.device) -> None:
        with patch.dict(os.environ, self.environment):
            self.load(path, tensors, device)


def settings_for(device: torch.device, *, is_gguf: bool) -> list[Setting]:
    if is_gguf:
        return [Setting(GGUF_READER, "in file order", _gguf)]
    fast, runai = partial(Setting, "fastsafetensors"), partial(Setting, "Run:ai streamer")
    through_cache = {"FASTSAFETENSORS_ODIRECT": "0"}
    capped = {"RUNAI_STREAMER_MEMORY_LIMIT": str(512 * MIB)}
    buffered = {**capped, "RUNAI_STREAMER_FS_STRATEGY": "sync_buffered"}
    parallel = {"FLASHPACK_CPU_PARALLEL_READ": "1"}
    settings = [
        Setting(MMAP, "in file order", partial(_safetensors, backend="mmap")),
        Setting(PREAD, "in file order", partial(_safetensors, backend="pread")),
        fast("default", _fastsafetensors),
        fast("buffered", _fastsafetensors, through_cache),
        fast("buffered, 1 thread", partial(_fastsafetensors, threads=1), through_cache),
        runai("default", _runai),
        runai("512 MiB", _runai, capped),
        runai("512 MiB, buffered", _runai, buffered),
        runai("512 MiB, buffered, 1 thread", _runai, {**buffered, "RUNAI_STREAMER_CONCURRENCY": "1"}),
        Setting(FLASHPACK, "default", _flashpack),
        Setting(FLASHPACK, "parallel", _flashpack, parallel),
        Setting(FLASHPACK, "16 threads", _flashpack, {**parallel, "FLASHPACK_NO_THREAD_CLAMP": "1"}),
        Setting(FLASHPACK, "parallel, buffered", _flashpack, {**parallel, "FLASHPACK_DIRECT_IO": "0"}),
        Setting(FLASHPACK, "1 thread", _flashpack, {**parallel, "FLASHPACK_READ_THREADS": "1"}),
    ]
    if device.type == "cuda":
        settings += [
            fast("GPUDirect Storage", partial(_fastsafetensors, gpu_direct=True)),
            Setting(MMAP, "onto the GPU", partial(_safetensors, backend="mmap", onto_device=True)),
            Setting(PREAD, "onto the GPU", partial(_safetensors, backend="pread", onto_device=True)),
            runai("onto the GPU", partial(_runai, onto_device=True)),
            Setting("InstantTensor", "no copy", _instanttensor),
        ]
    return settings


@contextmanager
def packed_beside(path: Path, names: list[str]) -> Iterator[Path]:
    """Those tensors as stored, in flashpack's format. A view of a folder that has them already shows them."""
    from flashpack import pack_to_file

    packed = path.with_name(f"{path.stem}.benchmark-{os.getpid()}.flashpack")
    if packed.exists():
        yield packed
        return
    try:
        with _open(path) as file:
            pack_to_file({name: file.get_tensor(name) for name in names}, str(packed), None)
        yield packed
    finally:
        if packed.exists():
            packed.unlink()


def _open(path: Path, **options: str) -> Any:
    safe_open: Any = safetensors.safe_open
    return safe_open(path, "pt", **options)


def _safetensors(path: Path, tensors: Tensors, device: torch.device, backend: str, onto_device: bool = False) -> None:
    with _open(path, backend=backend, device=str(device) if onto_device else "cpu") as file:
        for name in filter(tensors.__contains__, file.offset_keys()):
            tensors[name].copy_(file.get_tensor(name))


def _gguf(path: Path, tensors: Tensors, device: torch.device) -> None:
    from gguf import GGUFReader

    for stored in GGUFReader(path, "c").tensors:  # Its blocks stay packed, as in the web UIs.
        if stored.name in tensors:
            tensor = tensors[stored.name]
            tensor.copy_(torch.from_numpy(stored.data.reshape(-1)).view(tensor.dtype).view(tensor.shape))


def _fastsafetensors(
    path: Path, tensors: Tensors, device: torch.device, threads: int = 16, gpu_direct: bool = False
) -> None:
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(None, str(device), max_threads=threads, nogds=not gpu_direct)
    loader.set_tensor_filter(tensors.__contains__)
    loader.add_filenames({0: [str(path)]})
    buffers = loader.copy_files_to_device()
    for name, tensor in tensors.items():
        tensor.copy_(buffers.get_tensor(name))
    buffers.close()
    loader.close()


def _runai(path: Path, tensors: Tensors, device: torch.device, onto_device: bool = False) -> None:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(
            str(path), device=str(device) if onto_device else "cpu", tensor_names=list(tensors), owned=False
        )
        for name, tensor in streamer.get_tensors():
            tensors[name].copy_(tensor)


def _flashpack(path: Path, tensors: Tensors, device: torch.device) -> None:
    from flashpack.deserialization import iterate_from_flash_tensor, read_flashpack_file

    for name, tensor in iterate_from_flash_tensor(*read_flashpack_file(str(path), device)):
        tensors[name].copy_(tensor.reshape(tensors[name].shape))


def _instanttensor(path: Path, tensors: Tensors, device: torch.device) -> None:
    from instanttensor import safe_open

    with safe_open(
        str(path), framework="pt", device=device.index or 0, copy=False, tensor_filter=list(tensors)
    ) as file:
        for name, tensor in file.tensors():
            tensors[name].copy_(tensor)
