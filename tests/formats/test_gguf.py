"""The tensor table of a GGUF file."""

import struct
from functools import partial

import pytest
import torch
from support.files import gguf_text, original_shape_key, write_gguf

from warmload import CheckpointError, load_file, load_into
from warmload.cli import main
from warmload.convert.source import open_source
from warmload.formats.gguf import MAX_ITEMS, MAX_NESTING, MAX_VALUE_BYTES, read_gguf_header, read_gguf_metadata
from warmload.manager.catalog.facts import Facts, examine
from warmload.manager.catalog.folder import Found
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


def test_the_metadata_has_each_value_but_a_vocabulary(tmp_path):
    keys = [
        (b"vocabulary", 9, struct.pack("<IQ", 0, MAX_VALUE_BYTES) + bytes(MAX_VALUE_BYTES)),
        (b"flag", 7, b"\1"),
        (b"offset", 11, struct.pack("<q", -5)),
        original_shape_key("q4_k", (4, 256)),
    ]
    assert read_gguf_metadata(FileIdentity.of(write_gguf(tmp_path / "a.gguf", TENSORS, KEYS + keys))) == {
        "general.architecture": "flux",
        "tokens": ["a", ""],
        "scores": [0.5, 1.5],
        "general.alignment": 32,
        "vocabulary": None,
        "flag": True,
        "offset": -5,
        "comfy.gguf.orig_shape.q4_k": [4, 256],
    }


def test_shapes_count_values(tmp_path):
    key = original_shape_key("q4_k", (4, 16, 16))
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
        ({}, (b"k", 9, struct.pack("<IQ", 8, MAX_ITEMS)), "more than 4,000,000 texts"),
        ({}, (b"k", 9, struct.pack("<IQ", 9, 1) * (MAX_NESTING + 2)), "nested more than"),
        ({}, (b"k", 8, struct.pack("<Q", 2**60)), "larger than 100 MB"),
        ({}, (b"k", 77, b""), "unknown type 77"),
        ({}, (b"general.alignment", 4, bytes(4)), "alignment is zero"),
        ({"a": (0, (0, 2**63), b"")}, KEYS[0], "impossible shape"),
        ({"a": (0, (1,), b"aaaa")}, original_shape_key("a", (2, 2)), "impossible original shape"),
    ],
    ids=range(11),
)
def test_a_bad_header_is_explained(tmp_path, tensors, key, cause):
    with pytest.raises(CheckpointError, match=f"a.gguf .*{cause}"):
        read_gguf_header(FileIdentity.of(write_gguf(tmp_path / "a.gguf", tensors, [key])))


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (struct.pack("<IQQ", 1, 0, 0), "version 1 of the format"),
        (struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (struct.pack("<IQQ", 3, 2**40, 0), "more than 100,000 tensors"),
        (struct.pack("<IQQ", 3, 0, 2**40), "more than 200,000 keys"),
        (struct.pack("<IQQ", 3, 1, 0), "ends inside its header"),
    ],
    ids=range(5),
)
def test_its_first_bytes_can_be_enough_to_refuse_it(tmp_path, start, cause):
    (path := tmp_path / "a.gguf").write_bytes(b"GGUF" + start)
    with pytest.raises(CheckpointError, match=f"a.gguf .*{cause}"):
        read_gguf_header(FileIdentity.of(path))


def test_nothing_hands_out_or_casts_its_packed_bytes(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", TENSORS)
    for use in (load_file, partial(load_into, torch.nn.Linear(1, 1)), open_source):
        with pytest.raises(CheckpointError, match=r"a\.gguf is a GGUF file, whose blocks"):
            use(path)


def test_the_commands_and_the_catalog_know_it(tmp_path, capsys):
    path = write_gguf(tmp_path / "a.gguf", {f"double_blocks.{name}": each for name, each in TENSORS.items()}, KEYS)
    assert main(["inspect", str(path)]) == 0
    assert "a.gguf is a bare diffusion model (Flux, GGUF Q4_K)." in capsys.readouterr().out
    assert main(["bench", str(path), "--runs", "1", "--device", "cpu", "--dtype", "fp16"]) == 0
    assert "Skipped the cast" in capsys.readouterr().out
    assert examine(Found(path, 0, 0)) == Facts("Flux (bare diffusion model)", "GGUF Q4_K", 624)
