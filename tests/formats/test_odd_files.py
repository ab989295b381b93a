"""Files and paths that are unusual, but usable."""

import json
import math
import os
import random
import stat
import sys
from pathlib import Path

import pytest
import torch
from support.files import FLOATS, differences, module_for, noise, raw_bytes, weights, write, write_raw

from warmload import Staging, WarmCache, load_file, load_into
from warmload.convert.plan import plan_conversion
from warmload.convert.run import convert
from warmload.convert.source import open_source
from warmload.formats.dtypes import FORMAT_DTYPES, is_castable

pytestmark = pytest.mark.usefixtures("slow_drive")

SMALL = weights(count=2, shape=(5, 7))
DTYPES = {code: getattr(torch, name) for code, (_, name) in FORMAT_DTYPES.items() if hasattr(torch, name)}


def require_exact(path, tensors, scratch):
    """From the file, the cache, a staged copy and a converted file."""
    assert differences(load_file(path), tensors) == []
    cache, staging = WarmCache(10**8), Staging(scratch / "fast", 10**9)
    for source, options in [("disk", {"cache": cache}), ("ram", {"cache": cache}), ("staged", {})]:
        assert load_into(module := module_for(tensors), path, staging=staging, **options).source == source
        assert differences(module, tensors) == []
        assert staging.wait(60)
    convert(plan_conversion(open_source(path)), converted := scratch / "converted.safetensors")
    assert differences(load_file(converted), tensors) == []


@pytest.mark.parametrize("seed", range(8))
def test_any_order_spacing_and_padding_in_the_header(tmp_path, seed):
    rng, data, entries = random.Random(seed), b"", [("__metadata__", None)]
    tensors = {"odd": noise(3, dtype=torch.uint8), "scalar": noise(), "v_pred": torch.empty(0), "no_rows": noise(0, 4)}
    tensors |= {"wide": noise(3, 3, dtype=torch.float64), 'é模"\\': noise(9)}
    codes = {dtype: code for code, dtype in DTYPES.items()}
    for name, tensor in rng.sample(list(tensors.items()), len(tensors)):
        offsets = [len(data), len(data := data + raw_bytes(tensor))]
        fields = [("dtype", codes[tensor.dtype]), ("shape", tensor.shape), ("data_offsets", offsets), ("unknown", [1])]
        entries.append((name, dict(rng.sample(fields, len(fields)))))
    rng.shuffle(entries)
    text = json.dumps(dict(entries), indent=rng.choice([None, "\t", "\r"]), ensure_ascii=seed % 2).encode()
    text = b" " * rng.choice([0, 3, 100]) + text + b"\n" * rng.randrange(3)
    (path := tmp_path / "a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    require_exact(path, tensors, tmp_path)


@pytest.mark.parametrize("dtype", [None, *FLOATS], ids=str)
def test_every_dtype_in_one_file(tmp_path, dtype):
    header, data, tensors = {}, b"", {}
    for code, stored in DTYPES.items():
        raw = bytes(byte % 2 if code == "BOOL" else byte for byte in random.Random(0).randbytes(15 * stored.itemsize))
        tensors[code] = torch.frombuffer(bytearray(raw), dtype=torch.uint8).view(stored).view(3, 5)
        offsets = [len(data), len(data := data + raw)]
        header[code] = {"dtype": code, "shape": [3, 10 if code == "F4" else 5], "data_offsets": offsets}
    path = write_raw(tmp_path / "a.safetensors", header, data, misalign=3)
    expected = {code: t.to(dtype) if dtype and is_castable(t.dtype) else t for code, t in tensors.items()}
    convert(plan_conversion(open_source(path)), converted := tmp_path / "converted.safetensors")
    for found in (load_file(path, dtype=dtype), load_file(converted, dtype=dtype)):
        assert {code: (t.dtype, t.shape) for code, t in found.items()} == {
            c: (t.dtype, t.shape) for c, t in expected.items()
        }
        assert all(torch.equal(found[code].view(torch.uint8), t.view(torch.uint8)) for code, t in expected.items())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_infinity_and_the_smallest_values(tmp_path, dtype):
    values = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, -0.0, 1e-7, 1e-44, 7e4]).repeat(8)
    path = write(
        tmp_path / "a.safetensors", tensors := {f"in_{str(each)[6:]}": values.to(each) for each in FLOATS}, misalign=1
    )
    require_exact(path, tensors, tmp_path)
    assert differences(load_file(path, dtype=dtype), tensors, dtype) == []


def test_very_large_metadata(tmp_path):
    metadata = {"thumbnail": "A" * 20_000_000, "workflow": json.dumps([[[{"a": "\\"}]]] * 50_000), "deep": "[" * 9999}
    require_exact(write(tmp_path / "a.safetensors", SMALL, metadata=metadata), SMALL, tmp_path)


@pytest.mark.parametrize("trailer", [bytes(5000), b"\n", b"\r\n"], ids=["zeros", "LF", "CRLF"])
def test_padding_after_the_last_tensor(tmp_path, trailer):
    with (path := write(tmp_path / "a.safetensors", SMALL)).open("ab") as file:
        file.write(trailer)
    require_exact(path, SMALL, tmp_path)


def test_zeros_that_are_weights(tmp_path):
    zeros = {f"z{index}": torch.zeros(600, 1024) for index in range(3)}
    lora = {f"lora_unet_{name}.lora_up.weight": tensor for name, tensor in zeros.items()}
    one_layer = {"model.diffusion_model.w": noise(9), "b": noise(9), "z": torch.zeros(2000, 1024)}
    unused = one_layer | {f"model_ema.{name}": tensor for name, tensor in zeros.items()}
    for index, tensors in enumerate((lora, one_layer, unused)):
        assert differences(load_file(write(tmp_path / f"{index}.safetensors", tensors)), tensors) == []


@pytest.mark.parametrize(
    "name",
    [
        "A.SafeTensors",
        "a.SFT",
        "模型 модель نموذج 🎨.safetensors",
        "e\u0301 [v2] #1 %20 '&;.safetensors",
        "-.safetensors",
    ],
    ids=range(5),
)
def test_any_name(tmp_path, name):
    (folder := tmp_path / name.partition(".")[0]).mkdir()
    require_exact(write(folder / name, SMALL), SMALL, tmp_path)
    assert differences(load_file(folder), SMALL) == []


@pytest.mark.skipif(sys.platform != "linux", reason="other systems insist on Unicode")
def test_a_name_in_a_legacy_encoding(tmp_path):
    require_exact(write(tmp_path / os.fsdecode(b"caf\xe9.safetensors"), SMALL), SMALL, tmp_path)


def test_a_long_path(tmp_path):
    folder = Path(("\\\\?\\" if sys.platform == "win32" else "") + str(tmp_path), *["d" * 100] * 4)
    folder.mkdir(parents=True)
    require_exact(write(folder / "a.safetensors", SMALL), SMALL, tmp_path)


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has them")
@pytest.mark.parametrize("prefix", ["\\\\", "\\\\?\\UNC\\"])
def test_a_unc_path(tmp_path, prefix):
    path = write(tmp_path / "a.safetensors", SMALL)
    require_exact(f"{prefix}localhost\\{str(path).replace(':', '$')}", SMALL, tmp_path)


@pytest.mark.parametrize("linked", ["file", "folder"])
def test_a_link(tmp_path, linked):
    (tmp_path / "real").mkdir()
    path, link = write(tmp_path / "real" / "a.safetensors", SMALL), tmp_path / "link.safetensors"
    try:
        link.symlink_to(path if linked == "file" else path.parent, linked == "folder")
        link.stat()
    except OSError:
        pytest.skip("this system makes no symbolic links")
    require_exact(link if linked == "file" else link / path.name, SMALL, tmp_path)


def test_a_read_only_file(tmp_path):
    (path := write(tmp_path / "a.safetensors", SMALL)).chmod(stat.S_IREAD)
    before = path.stat()
    require_exact(path, SMALL, tmp_path)
    assert (path.stat().st_mode, path.stat().st_mtime_ns) == (before.st_mode, before.st_mtime_ns)
