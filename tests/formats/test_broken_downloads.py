"""Files that a downloader has shifted or left holes in are refused. Zeros that are meant load."""

import io
import math
import os
import random
from itertools import pairwise

import pytest
import torch
from support.files import differences, module_for, noise, raw_bytes, write, write_gguf, write_shards

from warmload import CheckpointError, Staging, WarmCache, load_file, load_into
from warmload.common.errors import ReadStoppedError
from warmload.common.units import KIB, MIB
from warmload.convert.plan import plan_conversion
from warmload.convert.run import convert
from warmload.convert.source import open_source
from warmload.formats import integrity
from warmload.formats.damage import KNOWN_DAMAGE, KnownDamage
from warmload.formats.holes import ZeroScanner
from warmload.formats.shards import find_model, header_of
from warmload.formats.weight_file import GGUF, PICKLE, WeightFile
from warmload.loader.hashing import HashJob
from warmload.loader.load import Load
from warmload.loader.scheduler import DiskScheduler
from warmload.system.identity import FileIdentity
from warmload.timing.recorder import Recorder

UNFINISHED = "as an unfinished download does. Let it finish, or download the model again"
SHIFTED = "more than its header describes"
SHAPES = [(80, 768), (160, 320), (24, 256, 3, 3), (1, 47, 1280), (4, 24, 640), (50, 1152)]
POOL = noise(200_000, dtype=torch.float32)
LAYERS = {f"w{index}": noise(1000, 1100, seed=index) for index in range(6)}  # 2.2 MB each.


def drawn(rng, shape):
    return POOL[rng.randrange(100_000) :][: math.prod(shape)].view(shape).clone()


def model_for(rng):
    """Weights of any family: matrices, kernels and their small companions, in one of the usual precisions."""
    precision = rng.choice(["fp16", "bf16", "fp32", "fp32 from bf16", "int8"])
    tensors = {}
    for layer in range(8):
        values = drawn(rng, shape := rng.choice(SHAPES))
        tensors[f"{layer}.weight"] = {
            "fp16": values.half(),
            "bf16": values.bfloat16(),
            "fp32": values,
            "fp32 from bf16": values.bfloat16().float(),
            "int8": (values * 30).clamp(-127, 127).to(torch.int8),
        }[precision]
        tensors[f"{layer}.bias"] = rng.choice([torch.zeros(shape[0]), noise(shape[0]), torch.arange(77)])
    return tensors


def blank(path, start, end):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(min(end, path.stat().st_size) - start))
    return path


def with_hole(tmp_path, name="a.safetensors"):
    return blank(write(tmp_path / name, LAYERS), 3 * MIB, 4 * MIB)


def is_refused(path):
    try:
        load_file(path)
    except CheckpointError as error:
        return path.name in str(error) and UNFINISHED in str(error)
    return False


def segments(rng, size):
    """Each connection has a share of the file, and one has not reached its end."""
    share = size // rng.choice([2, 4, 8])
    end = rng.randrange(share, size - share // 2, share)
    return end - rng.randrange(16 * KIB, share - 8 * KIB), end


def pieces(rng, size):
    piece = rng.choice([16, 32, 128]) * KIB
    return (start := rng.randrange(piece, size - piece, piece)), start + piece


def preallocated(rng, size):
    return rng.randrange(8 * KIB, size - 16 * KIB), size


def is_mid_row(tensors, offset):
    for tensor in (tensor for tensor in tensors if tensor.start < offset < tensor.end and len(tensor.shape) > 1):
        row = math.prod(tensor.shape[-1 if len(tensor.shape) == 3 else 1 :]) * tensor.dtype.itemsize
        return 32 < (offset - tensor.start) % row < row - 32 and tensor.start + row < offset < tensor.end - row
    return False


@pytest.mark.parametrize("downloader", [segments, pieces, preallocated])
def test_a_hole_is_refused_unless_chance_puts_its_edges_between_rows(tmp_path, downloader):
    cutting = 0
    for seed in range(40):
        rng = random.Random(seed)
        path = write(tmp_path / f"{seed}.safetensors", model_for(rng), misalign=rng.choice([0, 0, 3]))
        tensors, (start, end) = header_of(find_model(path)).tensors.values(), downloader(rng, path.stat().st_size)
        if is_mid_row(tensors, start) or is_mid_row(tensors, end):
            assert is_refused(blank(path, start, end)), seed
            cutting += 1
    assert cutting > 30


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("fault", ["restarted", "repeated", "error text"])
def test_surplus_bytes_are_refused(tmp_path, fault, seed):
    rng = random.Random(seed)
    tensors = model_for(rng) | ({"untrained": torch.zeros(64, rng.choice([128, 9000]))} if seed % 2 else {})
    whole = (path := write(tmp_path / "a.safetensors", tensors)).read_bytes()
    at = rng.randrange(40 * KIB, len(whole) // 3)
    surplus = {"restarted": whole[:at], "repeated": whole[at - 32 * KIB : at], "error text": b"502 Bad Gateway\r\n"}
    path.write_bytes(content := whole[:at] + surplus[fault] + whole[at:])
    with pytest.raises(CheckpointError, match=f"a.safetensors has .* {SHIFTED}.*Download the model again"):
        load_file(path)
    assert path.read_bytes() == content


def blank_as_meant(rng, tensors):
    names = list(tensors)
    for _ in range(rng.randint(1, 4)):
        first = rng.randrange(len(names))
        weight = tensors[rng.choice(names[::2])]
        rows = weight.view(-1, weight.shape[-1]) if weight.dim() == 3 else weight.view(len(weight), -1)
        start, end = sorted(rng.sample(range(len(rows) + 1), 2))
        match rng.choice(["layers", "part", "rows", "first rows", "last rows", "columns", "pruned", "sparse"]):
            case "layers":
                for name in rng.sample(names, 5):
                    tensors[name].zero_()
            case "part":
                for name in names[first : rng.choice([first + 6, None])]:
                    tensors[name].zero_()
            case "rows":
                rows[start:end] = 0
            case "first rows":
                rows[:end] = 0
            case "last rows":
                rows[start:] = 0
            case "columns":
                rows[:, rng.choice([slice(rows.shape[1] // 3), slice(rows.shape[1] // 3, None)])] = 0
            case "pruned":
                rows[drawn(rng, rows.shape) < rng.choice([0.0, 1.3])] = 0
            case "sparse":
                rows[drawn(rng, rows.shape) < 3.8] = 0
    return tensors


def test_zeros_that_are_meant_load(tmp_path):
    for seed in range(120):
        rng = random.Random(seed)
        path = write(tmp_path / f"{seed}.safetensors", tensors := blank_as_meant(rng, model_for(rng)))
        assert differences(load_file(path), tensors) == []
        path.unlink()


def test_large_blanks_and_masks_load(tmp_path):
    zeros = {f"z{index}": torch.zeros(600, 1024) for index in range(3)}
    embedding = torch.cat([noise(500, 768), torch.zeros(900, 768).half()])
    masks = {"eye": torch.eye(300, 9000), "causal": torch.ones(40, 9000).tril(), "z": torch.zeros(99, 99)}
    for index, tensors in enumerate((zeros, {"e": embedding, "w": noise(9)} | zeros, {"e": embedding}, masks)):
        assert differences(load_file(write(tmp_path / f"{index}.safetensors", tensors)), tensors) == []


def test_a_hole_between_rows_is_known_by_its_other_marks(tmp_path):
    aligned = {f"w{index}": noise(600, 2048, seed=index) for index in range(6)}
    holes = {"one": (MIB, 2 * MIB), "two": (2 * MIB + 16 * KIB, 3 * MIB), "end": (8 * MIB, 99 * MIB)}
    for name, (start, end) in holes.items():
        convert(
            plan_conversion(open_source(write(tmp_path / f"{name}.sft", aligned))), tmp_path / f"{name}.safetensors"
        )
        assert is_refused(blank(tmp_path / f"{name}.safetensors", start, end))


@pytest.mark.parametrize("arrived", [0, 50_000, 12_288 * 9])
def test_a_download_that_has_hardly_begun(tmp_path, arrived):
    norms = {f"norm{index}": noise(3072, dtype=torch.float32, seed=index) for index in range(20)}
    path = write(tmp_path / "a.safetensors", {f"model.diffusion_model.{n}": t for n, t in (norms | LAYERS).items()})
    assert is_refused(blank(path, header_of(find_model(path)).data_start + arrived, 99 * MIB))


def test_blanks_that_look_like_holes_load(tmp_path):
    embedding, absmax, padded, dead = noise(900, 768), noise(6400, 48).float(), noise(MIB), noise(200, 768)
    embedding[500:], absmax[11:5000], padded[700_001:], dead[50:150] = 0, 0, 0, 0
    dead[50, 30] = 1
    tensors = {"dead": dead, "w.absmax": absmax.view(-1), "padded": padded} | LAYERS | {"embedding": embedding}
    tensors |= {f"blank{index}": torch.zeros(400, 1024) for index in range(3)}
    assert differences(load_file(write(tmp_path / "a.safetensors", tensors)), tensors) == []


@pytest.mark.parametrize("surplus", [625, 639, 640])
def test_zeros_that_were_pushed_out_are_no_padding(tmp_path, surplus):
    whole = (path := write(tmp_path / "a.safetensors", {"w": noise(99, 99), "b": torch.zeros(160)})).read_bytes()
    path.write_bytes(whole[:5000] + b"x" * surplus + whole[5000:])
    with pytest.raises(CheckpointError, match=SHIFTED):
        load_file(path)


def test_a_hole_in_a_packed_matrix(tmp_path):
    packed = torch.randint(256, (2 * MIB, 1), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert is_refused(blank(write(tmp_path / "nf4.safetensors", {"w": packed}), 500_015, 900_015))


def test_zeros_at_the_end_are_found_before_the_module_is_touched(tmp_path, reads):
    path = blank(write(tmp_path / "a.safetensors", LAYERS), 12 * MIB, 99 * MIB)
    with pytest.raises(CheckpointError, match="ends in zeros"):
        load_into(module_for(LAYERS), path)
    assert reads == []


def test_the_shard_is_named(tmp_path):
    index = write_shards(tmp_path, LAYERS, count=2)
    shard = blank(max(tmp_path.glob("*.safetensors")), MIB, 2 * MIB)
    with pytest.raises(CheckpointError, match=f"{shard.name} has 1 MB of zeros after its first 1 MB"):
        load_file(index)
    shard.write_bytes(shard.read_bytes() + b"<html>")
    with pytest.raises(CheckpointError, match=f"{shard.name} has 6 bytes {SHIFTED}"):
        load_file(index)


def test_a_hole_is_followed_beyond_the_tensors_that_are_read(tmp_path):
    path = blank(write(tmp_path / "a.safetensors", LAYERS), 3 * MIB, 8 * MIB)
    with pytest.raises(CheckpointError, match="5 MB of zeros"):
        load_into(module_for({"w2": LAYERS["w2"]}), path)


@pytest.mark.usefixtures("slow_drive")
def test_nothing_is_kept_of_a_broken_file(tmp_path):
    cache, staging = WarmCache(10**9), Staging(tmp_path / "fast", 10**9)
    with pytest.raises(CheckpointError, match=UNFINISHED):
        load_into(module_for(LAYERS), with_hole(tmp_path), cache=cache, staging=staging)
    with pytest.raises(CheckpointError, match=UNFINISHED):
        convert(plan_conversion(open_source(with_hole(tmp_path, "b.safetensors"))), tmp_path / "c.safetensors")
    assert staging.wait(60)
    assert cache.held_bytes == 0
    files = [path.name for path in tmp_path.rglob("*.*") if path.suffix != ".lock"]
    assert sorted(files) == ["a.safetensors", "b.safetensors"]


@pytest.mark.usefixtures("small_blocks")
def test_a_read_that_is_set_aside_keeps_no_hole(tmp_path, reads):
    def stop_after_two_reads():
        if len(reads) >= 2:
            raise ReadStoppedError

    cache = WarmCache(10**9)
    load = Load(
        find_model(blank(write(tmp_path / "a.sft", LAYERS), MIB, 2 * MIB)), Recorder("", stop_after_two_reads), cache
    )
    with pytest.raises(CheckpointError, match=UNFINISHED):
        load.prefetch(list(LAYERS))
    assert cache.held_bytes == 0


@pytest.mark.usefixtures("slow_drive")
@pytest.mark.parametrize("fault", ["hole", "surplus"])
def test_a_copy_that_an_earlier_version_staged_is_not_used(tmp_path, monkeypatch, fault):
    path = with_hole(tmp_path) if fault == "hole" else write(tmp_path / "a.safetensors", LAYERS)
    path.write_bytes(path.read_bytes() + b"surplus" * (fault == "surplus"))
    staging = Staging(tmp_path / "fast", 10**9)
    with monkeypatch.context() as unchecked:
        unchecked.setattr(integrity, "_first_hole", lambda *arguments: None)
        unchecked.setattr(integrity, "_ends_in_padding", lambda *arguments: True)
        load_file(path, staging=staging)
        assert staging.wait(60)
    assert staging.find(find_model(path)) is not None
    with pytest.raises(CheckpointError, match=r"^a\.safetensors has"):
        load_file(path, staging=staging)


def test_a_second_try_is_refused_at_once_also_after_a_restart(tmp_path, monkeypatch, reads):
    def restart():
        monkeypatch.setattr(integrity, "KNOWN_DAMAGE", known := KnownDamage())
        known.keep_in(tmp_path / "state")

    restart()
    path = with_hole(tmp_path)
    assert is_refused(path)
    reads.clear()
    assert is_refused(path)
    restart()
    assert is_refused(path)
    assert reads == []


def test_a_hole_that_is_filled_under_the_same_date_is_forgotten(tmp_path):
    path = with_hole(tmp_path)
    assert is_refused(path)
    status = path.stat()
    os.utime(write(path, LAYERS), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert differences(load_file(path), LAYERS) == []
    assert KNOWN_DAMAGE.of(path, status.st_size, status.st_mtime_ns) is None


def test_meant_zeros_cost_no_second_read(tmp_path, monkeypatch):
    lora = {f"{n}.{kind}": noise(64, 640) * (kind == "down") + 0 for n in range(50) for kind in ("up", "down")}
    looks, read_range = [], integrity._read_range
    monkeypatch.setattr(integrity, "_read_range", lambda *arguments: looks.append(1) or read_range(*arguments))
    assert differences(load_file(write(tmp_path / "lora.safetensors", lora)), lora) == []
    assert len(looks) == 2  # The file's first bytes and its last.


def test_the_hash_finds_a_hole_in_a_file_that_no_load_reads(tmp_path):
    job = HashJob(DiskScheduler(), file := FileIdentity.of(with_hole(tmp_path)))
    job.finish()
    assert job.wait(60)
    assert job.sha256 is None
    with pytest.raises(CheckpointError, match=UNFINISHED):
        header_of(file)


def test_a_hole_in_a_pickle(tmp_path):
    def load():
        unpacked.append(1)
        return torch.load(path, weights_only=True)

    torch.save(LAYERS | {"blank": torch.zeros(99, 999)}, stream := io.BytesIO())
    (path := tmp_path / "a.ckpt").write_bytes(stream.getvalue())
    unpacked = []
    Load(FileIdentity.of(path), Recorder(""), file_format=PICKLE).read_into_page_cache()
    assert "blank" in Load(FileIdentity.of(path), Recorder(""), unpacker=load).header.tensors
    blank(path, 3 * MIB, 4 * MIB)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"a\.ckpt has 1 MB of zeros in 'w1'"):
            Load(FileIdentity.of(path), Recorder(""), unpacker=load)
    assert len(unpacked) == 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("none", None),
        ("padding", None),
        ("hole", UNFINISHED),
        ("end", "ends in zeros"),
        ("repeated", SHIFTED),
        ("cut", "is truncated"),
    ],
)
def test_gguf(tmp_path, fault, cause):
    def q8_0(seed):
        return 8, (500, 1280), random.Random(seed).randbytes(400 * 1360) + bytes(100 * 1360)

    tensors = {
        "a": q8_0(0),
        "z": (1, (64, 640), bytes(81_920)),
        "b": q8_0(1),
        "c": (1, (99, 641), raw_bytes(noise(99, 641))),
    }
    whole = (path := write_gguf(tmp_path / "a.gguf", tensors)).read_bytes()
    contents = {
        "none": whole,
        "padding": whole + bytes(-len(whole) % 32),
        "hole": whole[: 128 * KIB] + bytes(64 * KIB) + whole[192 * KIB :],
        "end": whole[:MIB].ljust(len(whole), b"\0"),
        "repeated": whole[:MIB] + whole[MIB - 64 * KIB :],
        "cut": whole[:-9],
    }
    path.write_bytes(contents[fault])

    def read():
        Load(FileIdentity.of(path), recorder := Recorder(""), file_format=GGUF).read_into_page_cache()
        return recorder.bytes_read

    if cause is None:
        assert read() == len(contents[fault])
        return
    with pytest.raises(CheckpointError, match=cause):
        read()
    with pytest.raises(CheckpointError, match=cause):
        WeightFile.read(FileIdentity.of(path))


def test_the_scanner_finds_every_long_run_however_the_reads_are_cut():
    for seed in range(300):
        rng, scanner, size = random.Random(seed), ZeroScanner(), 100 * KIB
        start = rng.randrange(size - 17 * KIB)
        end = rng.choice([start + 16 * KIB + 8, rng.randrange(start + 17 * KIB, size)])
        data = memoryview(b"\1" * start + bytes(end - start) + b"\1" * (size - end))
        reads = list(pairwise([0, *sorted(rng.sample(range(1, size), rng.randrange(4))), size]))
        for first, last in rng.sample(reads, len(reads)):
            scanner.scan(first, data[first:last])
        (run,) = scanner.runs()
        assert (0 <= run.start - start < 8, 0 <= end - run.end < 8) == (True, True), seed
