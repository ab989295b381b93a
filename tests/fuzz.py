"""Feeds mutated safetensors headers, indexes and GGUF headers to their parsers.

Anything but CheckpointError ends it with the input.

PYTHONPATH=lib python tests/fuzz.py [--count N] [--seed N]
"""

import argparse
import io
import json
import math
import posixpath
import random
import re
import struct
from collections import Counter
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

import safetensors
import torch
from support.files import gguf_bytes, gguf_text, original_shape_key

from warmload.common.errors import CheckpointError
from warmload.formats.dtypes import FORMAT_DTYPES
from warmload.formats.gguf import TYPES, in_original_rows, parse_gguf_header
from warmload.formats.header import header_length, parse_header
from warmload.formats.index import parse_index
from warmload.formats.weight_file import GGUF, WeightFile
from warmload.system.identity import FileIdentity

NAMES = ["a", "b.weight", "", "模型", '"\\', "\0", "\ud800", "__metadata__", "dtype", "shape", "weight_map", "[{"]
PATHS = ["a.safetensors", "x/b.safetensors", "../a", "/a", "C:a", "x\\..\\..\\a", "\\\\host\\a", ".. /a", "./a", "."]
NUMBERS = [0, 1, -1, 2, 8, 2**31, 2**59, 2**63, 2**64, 10**30, 0.5, 4.0, math.inf, math.nan]
SCRAPS = [*(bytes([byte]) for byte in b'0189"\\[]{},:-.e \n\0\xff'), b"null", b"\\u", b"\xef\xbb\xbf", b"[" * 200]
# Where safetensors accepts a file and we do not. docs/files.md states each.
STATED_DIFFERENCES = re.compile(
    "appears twice|cannot represent|middle of a byte|impossible shape|no real model has|"
    "does not describe a tensor|unknown dtype {"
)


def any_value(rng, depth=0):
    kind = rng.randrange(6 if depth < 2 else 4)
    if kind == 4:
        return [any_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 5:
        return {rng.choice(NAMES): any_value(rng, depth + 1) for _ in range(rng.randrange(3))}
    return rng.choice([NUMBERS, NAMES + PATHS, list(FORMAT_DTYPES), [None, True]][kind])


def mutate_tree(rng, node):
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node))) if node else None
    if key is None:
        return
    if isinstance(node[key], dict | list) and rng.random() < 0.75:
        mutate_tree(rng, node[key])
    elif (chance := rng.random()) < 0.15:
        del node[key]
    else:
        node[rng.choice(NAMES) if chance < 0.3 and isinstance(node, dict) else key] = any_value(rng)


def mutate_bytes(rng, data):
    start = rng.randint(0, len(data))
    end, elsewhere = start + rng.choice([0, 1, 1, rng.randrange(40)]), rng.randint(0, len(data))
    scrap = rng.choice([b"", rng.choice(SCRAPS), rng.randbytes(1), data[elsewhere : elsewhere + rng.randrange(80)]])
    return data[:start] + scrap + data[end:]


def mutated_text(rng, tree):
    for _ in range(rng.choice([0, 0, 1, 2])):
        mutate_tree(rng, tree)
    text = json.dumps(tree, ensure_ascii=rng.random() < 0.5).encode(errors="surrogatepass")
    for _ in range(rng.choice([0, 0, 1, 3])):
        text = mutate_bytes(rng, text)
    return text


def random_file(rng):
    tree, end = {"__metadata__": {rng.choice(NAMES): "x"}} if rng.random() < 0.3 else {}, 0
    for name in rng.sample(NAMES[:6], rng.randrange(4)):
        code, shape = rng.choice(list(FORMAT_DTYPES)), [rng.randrange(5) for _ in range(rng.randrange(3))]
        start, end = end, end + math.prod(shape) * FORMAT_DTYPES[code][0] // 8
        tree[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = mutated_text(rng, tree)
    data = len(text).to_bytes(8, "little") + text + rng.randbytes(end)
    return mutate_bytes(rng, data) if rng.random() < 0.15 else data


def our_tensors(data):
    file = FileIdentity(Path("a.safetensors"), len(data), 0, 0)
    header = parse_header(file, data[8 : 8 + header_length(file, data[:64])])
    assert all(
        tensor.empty("meta").numel() * tensor.dtype.itemsize == tensor.nbytes for tensor in header.tensors.values()
    )
    return {name: (t.dtype, list(t.shape), data[t.start : t.end]) for name, t in header.tensors.items()}


def their_tensors(data):
    try:
        rows = safetensors.deserialize(data)
    except safetensors.SafetensorError:
        return None
    tensors = {}
    for name, row in rows:
        shape = [*row["shape"][:-1], row["shape"][-1] // 2] if row["dtype"] == "F4" else row["shape"]
        tensors[name] = getattr(torch, FORMAT_DTYPES[row["dtype"]][1], None), shape, bytes(row["data"])
    return tensors


@contextmanager
def showing(data):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"On the input {data!r}") from error


def headers(count, seed):
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(count):
        with showing(data := random_file(rng)):
            theirs = their_tensors(data)
            try:
                ours = our_tensors(data)
            except CheckpointError as error:
                outcomes[
                    "refused" if theirs is None else f"only we refuse: {STATED_DIFFERENCES.search(str(error))[0]}"
                ] += 1
            else:
                assert theirs in (ours, None)
                outcomes["only we accept" if theirs is None else "accepted"] += 1
    return outcomes


def indexes(count, seed):
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(count):
        weight_map = {name: rng.choice(PATHS[: rng.choice([2, 2, 10])]) for name in rng.sample(NAMES, rng.randrange(4))}
        text = mutated_text(rng, {"metadata": {"total_size": 8}, "weight_map": weight_map})
        if rng.random() < 0.1:
            text = text.decode(errors="replace").encode(rng.choice(["utf-16", "utf-8-sig", "utf-32"]))[
                : rng.randrange(900)
            ]
        with showing(text):
            try:
                shards = parse_index("model.safetensors.index.json", text).values()
            except CheckpointError:
                outcomes["refused"] += 1
                continue
            for shard in shards:
                assert posixpath.normpath(posixpath.join("/models", shard)).startswith("/models/")
                assert not PureWindowsPath(shard).anchor
                assert ".." not in PureWindowsPath(shard).parts
            outcomes["accepted"] += 1
    return outcomes


def random_value(rng, kind, depth=0):
    if kind == 8:
        return gguf_text(rng.randbytes(rng.randrange(6)))
    if kind == 9:
        inner, count = rng.choice([0, 5, 8, 10, 9 if depth < 3 else 8]), rng.randrange(3)
        return struct.pack("<IQ", inner, count) + b"".join(random_value(rng, inner, depth + 1) for _ in range(count))
    return rng.randbytes({0: 1, 5: 4, 10: 8}[kind])


def random_gguf(rng):
    keys = [(b"key%d" % number, kind, random_value(rng, kind)) for number, kind in enumerate(rng.sample([0, 8, 9], 2))]
    keys += [(b"general.alignment", 4, struct.pack("<I", 32))] * rng.randrange(2)
    tensors = {}
    for name in rng.sample(["a", "b.weight", "模型", "double_blocks.0", "x\nlora"], rng.randrange(4)):
        kind, rows = rng.choice(list(TYPES)), [rng.randrange(3) for _ in range(rng.randrange(3))]
        tensors[name] = kind, (*rows, TYPES[kind].values), rng.randbytes(math.prod(rows) * TYPES[kind].nbytes)
        keys += [original_shape_key(name, tensors[name][1][::-1])] * rng.randrange(2)
    whole = gguf_bytes(tensors, keys)
    data, table_bytes = bytearray(whole), len(whole) - sum(len(raw) for _, _, raw in tensors.values())
    for _ in range(rng.choice([0, 1, 1, 3])):
        at, width = rng.randrange(table_bytes), rng.choice([1, 1, 4, 8])
        number = rng.choice([0, 1, 9, rng.randrange(256), 2**31, 2**59, 2**63, -1]) % 256**width
        data[at : at + width] = number.to_bytes(width, "little")
    return mutate_bytes(rng, bytes(data)) if rng.random() < 0.15 else bytes(data), whole, tensors


def gguf_headers(count, seed):
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(count):
        data, whole, written = random_gguf(rng)
        file = FileIdentity(Path("a.gguf"), len(data), 0, 0)
        with showing(data):
            try:
                header = parse_gguf_header(file, io.BytesIO(data))
            except CheckpointError:
                assert data != whole
                outcomes["refused"] += 1
                continue
            for tensor in in_original_rows(header):
                assert header.data_start <= tensor.start <= tensor.end <= len(data)
            for name, tensor in header.tensors.items():
                assert tensor.empty("meta").numel() * tensor.dtype.itemsize == tensor.nbytes
                assert math.prod(header.shapes[name]) == math.prod(header.gguf[name].shape)
            assert not header.tensors or "GGUF" in str(WeightFile(file, GGUF, header).contents)
            if data == whole:
                assert written == {n: (*header.gguf[n][:2], data[t.start : t.end]) for n, t in header.tensors.items()}
            outcomes["accepted"] += 1
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for fuzzed in (headers, indexes, gguf_headers):
        print(fuzzed.__name__, dict(fuzzed(options.count, options.seed)), flush=True)
