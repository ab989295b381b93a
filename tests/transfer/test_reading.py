import errno
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from support.files import differences, module_for, noise, weights, write

from warmload import CheckpointError, WarmCache, load_file, load_into
from warmload.system import files
from warmload.transfer import sources, spans
from warmload.transfer.devices import make_writer
from warmload.transfer.pacing import FEW, Pacer
from warmload.transfer.spans import BUFFER_BYTES, SPAN_BYTES, pack, plan_spans
from warmload.transfer.stream import Stream
from warmload.transfer.threads import cast_on_this_thread_only
from warmload.transfer.transfer import Transfer


def force_pace(monkeypatch, depth, direct=False):
    class Forced(Pacer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.depth, self.direct = depth, direct

        def observe(self, *args):
            pass

    monkeypatch.setattr(sources, "Pacer", Forced)


@pytest.fixture
def reads(monkeypatch):
    """Each read's offset, length and address."""
    made = []

    def read_at(file, path, offset, into, at_least=None):
        made.append((offset, len(into), torch.frombuffer(into, dtype=torch.uint8).data_ptr()))
        files.read_at(file, path, offset, into, at_least)

    monkeypatch.setattr(sources, "read_at", read_at)
    return made


@pytest.mark.parametrize("seed", range(30))
def test_a_plan_covers_each_wanted_byte_once_and_in_order(seed):
    chance = random.Random(seed)
    sizes = [chance.choice([0, 1, 7, 5000, SPAN_BYTES - 1, 3 * SPAN_BYTES]) for _ in range(30)]
    layout = pack((str(i), chance.choice([torch.uint8, torch.float16, torch.int64]), (n,)) for i, n in enumerate(sizes))
    shift = chance.randrange(9)
    wanted = [t._replace(start=t.start + shift, end=t.end + shift) for t in layout.values() if chance.random() < 0.7]
    spans = plan_spans(chance.sample(wanted, len(wanted)), bridge_bytes=chance.choice([0, 10**6]))

    assert all(earlier.end <= later.start for earlier, later in pairwise(spans))
    reached = {tensor.name: tensor.start for tensor in wanted}
    for span in spans:
        assert 2 * span.nbytes + 2 * 4096 <= BUFFER_BYTES
        for tensor, start, end in span.pieces:
            assert span.start <= start == reached[tensor.name] < end <= span.end
            assert (end - start) % tensor.dtype.itemsize == 0
            reached[tensor.name] = end
    assert reached == {tensor.name: tensor.end for tensor in wanted}


def test_small_tensors_are_read_in_large_requests_in_file_order(tmp_path, monkeypatch, reads):
    force_pace(monkeypatch, 1)
    tensors = weights(count=200, shape=(30_000,))
    module = module_for(dict(reversed(tensors.items())))
    load_into(module, write(tmp_path / "a.safetensors", tensors))
    assert len(reads) == 3
    assert all(offset + length == after[0] for (offset, length, _), after in pairwise(reads))


@pytest.mark.parametrize("depth", [1, FEW, 16])
@pytest.mark.parametrize("direct", [False, True])
def test_every_pace_gives_the_same_tensors(tmp_path, monkeypatch, depth, direct):
    force_pace(monkeypatch, depth, direct)
    tensors = {"odd": noise(3, dtype=torch.uint8)} | weights()
    assert differences(load_file(write(tmp_path / "a.safetensors", tensors, misalign=2)), tensors) == []


def test_direct_reads_are_whole_pages(tmp_path, monkeypatch, reads):
    """Wine and some file systems accept any read, and Windows does not."""
    force_pace(monkeypatch, FEW, direct=True)
    monkeypatch.setattr(sources, "open_for_reading", lambda path, direct: files.open_for_reading(path))
    load_file(write(tmp_path / "a.safetensors", weights(), misalign=3))
    assert len(reads) == 4
    assert {number % 4096 for read in reads for number in read} == {0}


def test_storage_that_refuses_direct_reads_is_read_buffered(tmp_path, monkeypatch):
    def open_buffered_only(path, direct):
        if direct:
            raise OSError(errno.EINVAL, "Invalid argument")
        return files.open_for_reading(path)

    force_pace(monkeypatch, FEW, direct=True)
    monkeypatch.setattr(sources, "open_for_reading", open_buffered_only)
    assert differences(load_file(write(tmp_path / "a.safetensors", weights())), weights()) == []


def test_short_reads_are_continued(tmp_path, monkeypatch):
    read_once = files._read_once
    monkeypatch.setattr(files, "_read_once", lambda file, offset, into: read_once(file, offset, into[:3]))
    (path := tmp_path / "a").write_bytes(b"0123456789")
    with files.open_for_reading(path) as file:
        files.read_at(file, path, 1, into := memoryview(bytearray(8)))
    assert bytes(into) == b"12345678"


def test_a_file_being_read_can_be_renamed_and_deleted(tmp_path):
    (path := tmp_path / "ü 模型.safetensors").write_bytes(b"data")
    with files.open_for_reading(path) as file:
        path.rename(tmp_path / "other").unlink()
        assert file.read() == b"data"


def test_the_next_read_does_not_wait_for_the_last_delivery(tmp_path, monkeypatch):
    second_read, write_span, overlapped = threading.Event(), Transfer.write, []

    def read_at(file, path, offset, into):
        if offset >= SPAN_BYTES:
            second_read.set()
        files.read_at(file, path, offset, into)

    def slow_write(self, *args):
        overlapped.append(second_read.wait(30))
        write_span(self, *args)

    force_pace(monkeypatch, 1)
    monkeypatch.setattr(sources, "read_at", read_at)
    monkeypatch.setattr(Transfer, "write", slow_write)
    load_file(write(tmp_path / "a.safetensors", weights(count=1)))
    assert overlapped == [True, True]


@pytest.mark.parametrize(
    ("fault", "cause"), [("error", "Input/output error"), ("cut", "changed while"), ("overwritten", "changed while")]
)
def test_a_fault_in_mid_read_is_explained_and_nothing_is_cached(tmp_path, monkeypatch, fault, cause):
    def read_at(file, path, offset, into, at_least=None):
        if offset > 2 * SPAN_BYTES and fault == "error":
            raise OSError(errno.EIO, "Input/output error")
        if offset > 2 * SPAN_BYTES and fault == "overwritten":
            os.utime(path, (1, 1))
        elif offset > 2 * SPAN_BYTES:
            os.truncate(path, offset)
        files.read_at(file, path, offset, into, at_least)

    force_pace(monkeypatch, 1)
    monkeypatch.setattr(sources, "read_at", read_at)
    cache = WarmCache(10**9)
    with pytest.raises(CheckpointError, match=cause):
        load_into(module_for(weights()), write(tmp_path / "a.safetensors", weights()), cache=cache)
    assert cache.held_bytes == 0


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_returns_only_when_no_reader_is_left(tmp_path, monkeypatch):
    steps = []

    def read_at(*args):
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)
        steps.append("read")

    monkeypatch.setattr(sources, "read_at", read_at)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with pytest.raises(KeyboardInterrupt):
        load_file(write(tmp_path / "a.safetensors", {"a": noise(4)}))
    signal.signal(signal.SIGINT, previous)
    assert steps == ["read"]


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
def test_limiting_one_threads_casts_leaves_other_threads_alone():
    def count_in_new_thread(prepare):
        with ThreadPoolExecutor(1, initializer=prepare) as pool:
            return pool.submit(torch.get_num_threads).result()

    before = torch.get_num_threads(), count_in_new_thread(None)
    assert count_in_new_thread(cast_on_this_thread_only) == 1
    assert (torch.get_num_threads(), count_in_new_thread(None)) == before


@pytest.mark.parametrize("seed", range(8))
def test_a_pace_that_changes_at_every_read_loses_nothing(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)

    class Restless(Pacer):
        fast_and_buffered = False

        def observe(self, *args):
            self.depth = chance.choice([1, FEW, 16])
            self.direct, self.fast_and_buffered = chance.choice([(False, False), (True, False), (False, True)])

    monkeypatch.setattr(sources, "Pacer", Restless)
    monkeypatch.setattr(spans, "SPAN_BYTES", 8192)
    tensors = weights(count=40, shape=(30_001,))
    assert differences(load_file(write(tmp_path / "a.safetensors", tensors, misalign=1)), tensors) == []


@pytest.mark.parametrize("misalign", [0, 1])
@pytest.mark.parametrize("left_out", [None, "vector"])
def test_a_span_is_cast_into_views_and_touches_nothing_beside_them(tmp_path, misalign, left_out):
    shapes = {"scalar": (), "vector": (7,), "matrix": (3, 5), "long": (SPAN_BYTES // 2,)}
    stored = {name: noise(*shape, dtype=torch.float32, seed=len(name)) for name, shape in shapes.items()}
    path = write(tmp_path / "a.safetensors", stored, misalign)
    stored.pop(left_out, None)
    padded = {name: torch.ones(tensor.numel() + 2, dtype=torch.float16) for name, tensor in stored.items()}
    module = torch.nn.Module()
    for name, tensor in stored.items():
        module.register_buffer(name, padded[name][1:-1].view(tensor.shape))
    load_into(module, path)
    edge = torch.ones(1)
    assert differences(padded, {name: torch.cat([edge, t.flatten(), edge]).half() for name, t in stored.items()}) == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_destination_that_is_too_small_is_not_overrun(dtype):
    stored, memory = {"a": noise(8)}, torch.ones(10, dtype=dtype)
    planned = plan_spans(spans.header_for(stored).tensors.values())
    Stream(sources.TensorSource(stored), planned, Transfer({"a": memory[:4]}, make_writer)).run()
    assert memory.tolist() == [*stored["a"][:4].tolist(), *[1] * 6]
