"""The tensor table of a GGUF file."""

import random
import struct
from contextlib import suppress

import pytest
import torch
from support.files import gguf_text, write_gguf

from warmload import CheckpointError, load_file
from warmload.formats.gguf import MAX_ITEMS, MAX_NESTING, read_gguf_header
from warmload.system.identity import FileIdentity

TENSORS = {"bias": (0, (3,), b"b" * 12), "q4_k": (12, (2, 512), b"q" * 576), "kernel": (30, (2, 1, 3, 3), b"k" * 36)}
KEYS = [
    (b"general.architecture", 8, gguf_text(b"flux")),
    (b"tokens", 9, struct.pack("<IQ", 8, 2) + gguf_text(b"a") + gguf_text(b"")),
    (b"scores", 9, struct.pack("<IQ2f", 6, 2, 0.5, 1.5)),
    (b"general.alignment", 4, struct.pack("<I", 32)),
]


def test_each_tensor_is_found(tmp_path):
    content = (path := write_gguf(tmp_path / "a.gguf", TENSORS, KEYS)).read_bytes()
    tensors = read_gguf_header(FileIdentity.of(path)).tensors.values()
    assert [content[tensor.start : tensor.end] for tensor in tensors] == [raw for _, _, raw in TENSORS.values()]
    assert [(tensor.dtype, tensor.shape) for tensor in tensors] == [
        (torch.float32, (3,)),
        (torch.uint8, (2, 288)),
        (torch.bfloat16, (2, 1, 3, 3)),
    ]


def test_shapes_count_values(tmp_path):
    key = (b"comfy.gguf.orig_shape.q4_k", 9, struct.pack("<IQ3i", 5, 3, 4, 16, 16))
    header = read_gguf_header(FileIdentity.of(write_gguf(tmp_path / "a.gguf", TENSORS, [key])))
    assert header.gguf == {
        "bias": (0, (3,), None),
        "q4_k": (12, (2, 512), (4, 16, 16)),
        "kernel": (30, (2, 1, 3, 3), None),
    }
    assert header.shapes == {"bias": (3,), "q4_k": (4, 16, 16), "kernel": (2, 1, 3, 3)}


@pytest.mark.parametrize(
    ("tensors", "key", "cause"),
    [
        ({"a": (99, (32,), b"")}, KEYS[0], "GGUF type 99, which Warmload does not know"),
        ({"a": (8, (33,), b"")}, KEYS[0], "impossible shape"),
        ({"a": (0, (2**62, 2**62), b"")}, KEYS[0], "impossible shape"),
        ({"a": (0, (99,), b"a"), "b": (0, (1,), b"b")}, KEYS[0], "overlaps"),
        ({}, (b"k", 9, struct.pack("<IQ", 8, MAX_ITEMS)), "more than 4,000,000 keys"),
        ({}, (b"k", 9, struct.pack("<IQ", 9, 1) * (MAX_NESTING + 2)), "nested more than"),
        ({}, (b"k", 8, struct.pack("<Q", 2**60)), "larger than 100 MB"),
        ({}, (b"k", 77, b""), "unknown type 77"),
        ({}, (b"general.alignment", 4, bytes(4)), "alignment is zero"),
    ],
    ids=range(9),
)
def test_a_bad_header_is_explained(tmp_path, tensors, key, cause):
    with pytest.raises(CheckpointError, match=f"a.gguf .*{cause}"):
        read_gguf_header(FileIdentity.of(write_gguf(tmp_path / "a.gguf", tensors, [key])))


def test_the_library_does_not_hand_out_its_packed_bytes(tmp_path):
    with pytest.raises(CheckpointError, match="is a GGUF file"):
        load_file(write_gguf(tmp_path / "a.gguf", TENSORS))


def test_a_mutated_header_is_refused_or_lies_within_the_file(tmp_path):
    whole, rng, accepted = write_gguf(tmp_path / "a.gguf", TENSORS, KEYS).read_bytes(), random.Random(0), 0
    for turn in range(1000):
        content = bytearray(whole[: rng.choice([None, None, rng.randrange(1, len(whole))])])
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(min(len(content), 330))] = rng.choice([0, 1, 255, rng.randrange(256)])
        (path := tmp_path / f"{turn}.gguf").write_bytes(content)
        with suppress(CheckpointError):
            header = read_gguf_header(FileIdentity.of(path))
            assert all(header.data_start <= t.start <= t.end <= len(content) for t in header.tensors.values())
            accepted += 1
    assert 0 < accepted < 1000
