"""A GGUF file in the RAM cache, a staged copy and the hash."""

import hashlib
import random
import struct

import pytest
import torch
from support.files import gguf_text, noise, original_shape_key, raw_bytes, write_gguf

from warmload import CheckpointError, Staging, WarmCache
from warmload.formats.weight_file import GGUF
from warmload.loader.hashing import HashJob
from warmload.loader.load import Load
from warmload.loader.scheduler import DiskScheduler
from warmload.system.identity import FileIdentity
from warmload.timing.recorder import Recorder


def blocks(count, nbytes, seed=0):
    return random.Random(seed).randbytes(count * nbytes)


# Padding follows each, and the header is longer than a read.
TENSORS = {
    "norm": (0, (3,), raw_bytes(noise(3, dtype=torch.float32))),
    "q4_k": (12, (20_001, 512), blocks(40_002, 144)),
    "bias": (30, (5,), raw_bytes(noise(5, dtype=torch.bfloat16))),
    "q8_0": (8, (1001, 256), blocks(8008, 34, seed=1)),
}
STORED = {name: raw for name, (_, _, raw) in TENSORS.items()}
KEYS = [
    (b"tokens", 9, struct.pack("<IQ", 8, 5000) + gguf_text(b"t" * 1000) * 5000),
    original_shape_key("q8_0", (2002, 128)),
]


@pytest.fixture
def path(tmp_path):
    write_gguf(path := tmp_path / "a.gguf", TENSORS, KEYS)
    path.write_bytes(path.read_bytes() + bytes(-path.stat().st_size % 32))
    return path


def opened(path, **options):
    return Load(FileIdentity.of(path), recorder := Recorder(""), file_format=GGUF, **options), recorder


def filled(load, dtype=None):
    load.fill(tensors := {name: tensor.empty(dtype=dtype) for name, tensor in load.header.tensors.items()})
    return {name: raw_bytes(tensor) for name, tensor in tensors.items()}


def test_the_second_load_is_from_ram(path):
    cache = WarmCache(10**8)
    for source in ("disk", "ram"):
        load, recorder = opened(path, store=cache)
        assert (filled(load), recorder.source) == (STORED, source)


def test_it_is_hashed_in_the_same_pass(path):
    load, _ = opened(path)
    job = load.hash_job = HashJob(DiskScheduler(), load.file.identity)
    assert filled(load) == STORED
    job.finish()
    assert job.wait(30)
    assert (job.sha256, job.bytes_reread) == (hashlib.sha256(path.read_bytes()).hexdigest(), 0)


@pytest.mark.usefixtures("slow_drive")
def test_a_staged_copy_has_its_header_and_bytes_even_after_a_cast(path, tmp_path):
    staging = Staging(tmp_path / "fast", 10**8)
    first, _ = opened(path, staging=staging)
    filled(first, torch.float16)
    assert staging.wait(30)
    copy = staging.find(first.file.identity)
    assert (copy.source_header, copy.sha256) == (first.header, hashlib.sha256(path.read_bytes()).hexdigest())
    load, recorder = opened(path, staging=staging)
    assert (filled(load), recorder.source, load.header.shapes["q8_0"]) == (STORED, "staged", (2002, 128))


def test_a_hole_is_found_and_not_cached(path):
    content, cache = bytearray(path.read_bytes()), WarmCache(10**8)
    content[6 << 20 : 7 << 20] = bytes(1 << 20)
    path.write_bytes(content)
    for _ in range(2):
        with pytest.raises(CheckpointError, match="of zeros after"):
            filled(opened(path, store=cache)[0])


@pytest.mark.parametrize(("kind", "original"), [(1, (320, 320)), (8, (320, 320)), (8, (320, 80, 2, 2))])
def test_blank_rows_of_a_reshaped_tensor_are_no_hole(tmp_path, kind, original):
    row = 640 if kind == 1 else 340
    raw = blocks(101, row) + bytes(102 * row) + blocks(117, row)
    path = write_gguf(tmp_path / "a.gguf", {"w": (kind, (400, 256), raw)}, [original_shape_key("w", original)])
    assert filled(opened(path)[0]) == {"w": raw}
