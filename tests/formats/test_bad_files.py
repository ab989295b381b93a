"""Files that only look like models. test_header.py has the foreign and the damaged safetensors files."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.files import noise, write_raw

import warmload
from warmload import CheckpointError, load_file
from warmload.formats.bounded_json import MAX_NESTING, MAX_VALUES
from warmload.formats.contents import identify, refuse_add_ons
from warmload.formats.header import MAX_TENSORS
from warmload.formats.weight_file import WeightFile
from warmload.system.identity import FileIdentity

MARKER = b'{"dtype":"F16","shape":[0],"data_offsets":[0,0]}'


def pickled():
    torch.save({"a": noise(99)}, stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.ckpt", b"", "is empty"),
        ("a.ckpt", bytes(999), "unfinished download"),
        ("a.ckpt", b"\xef\xbb\xbf\n<html>", "web page"),
        ("a.ckpt", b"GGUF\3\0\0\0", r"End its name in \.gguf"),
        ("a.ckpt", safetensors.torch.save({"a": noise(2)}), r"End its name in \.safetensors"),
        ("a.ckpt", pickled()[:-99], "truncated"),
        ("a.gguf", pickled(), r"end its name in \.ckpt"),
        ("a.gguf", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.gguf", b"words", "is not a GGUF file"),
    ],
    ids=range(9),
)
def test_what_a_web_ui_would_unpack_is_looked_at_first(tmp_path, name, content, cause):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=cause):
        WeightFile.read(FileIdentity.of(path))


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("lora_unet_a.lora_up.weight", "models/Lora"),
        ("decoder.conv_in.weight", "models/VAE"),
        ("control_model.input_blocks.0.0.weight", "models/ControlNet"),
        ("emb_params", "embeddings"),
    ],
)
def test_an_add_on_is_sent_to_its_folder(name, folder):
    with pytest.raises(CheckpointError, match=f"not a checkpoint. Move it to {folder}"):
        refuse_add_ons("a.safetensors", identify({name: (2, 2)}))


def with_field(text):
    return b'{"a":' + MARKER[:-1] + b',"x":' + text + b"}}"


def markers(count):
    return b"{" + b",".join(b'"%d":' % index + MARKER for index in range(count)) + b"}"


def test_a_header_may_reach_each_limit(tmp_path):
    nested = with_field(b"[" * (MAX_NESTING - 2) + b"]" * (MAX_NESTING - 2))
    assert list(load_file(write_raw(tmp_path / "nested.safetensors", nested))) == ["a"]
    assert len(load_file(write_raw(tmp_path / "many.safetensors", markers(MAX_TENSORS)))) == MAX_TENSORS


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_headers_beyond_the_limits_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    causes = {
        "nested more than": with_field(b"[" * (MAX_NESTING - 1) + b"]" * (MAX_NESTING - 1)),
        "nested more than 32": with_field(b"[" * 1_000_000),
        "values": with_field(b"[" + b"[]," * 30_000_000 + b"0]"),
        "2,000,000 values": with_field(b"[" + b'"",' * 30_000_000 + b"0]"),
        "digits": with_field(b"9" * 90_000_000),
        "100,000 tensors": markers(MAX_TENSORS + 1),
        "does not describe": b'{"a":[' + b"{}," * (MAX_VALUES // 2 - 9) + b"0]}",
        "nnn...": b'{"' + b"n" * 90_000_000 + b'":0}',
    }
    paths = [write_raw(tmp_path / f"{index}.safetensors", text) for index, text in enumerate(causes.values())]
    (index := tmp_path / "a.safetensors.index.json").write_bytes(causes["values"])
    code = """
import psutil, resource, sys, time, warmload
memory, seconds = psutil.Process().memory_info().vms + 2**30, int(time.process_time()) + 60
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
for path in sys.argv[1:]:
    try:
        warmload.load_file(path)
    except warmload.CheckpointError as error:
        print(error)
"""
    environment = os.environ | {"PYTHONPATH": str(Path(warmload.__file__).parents[1])}
    lines = subprocess.check_output(
        [sys.executable, "-c", code, *paths, index], env=environment, text=True
    ).splitlines()
    for cause, line in zip([*causes, "is no real index"], lines, strict=True):
        assert cause in line
        assert len(line) < 400
