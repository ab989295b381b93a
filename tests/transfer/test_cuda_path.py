"""The real transfer code, on the stand-in GPU."""

import gc
import itertools
import threading
from types import SimpleNamespace

import pytest
import torch
from support import gpu as stand_in
from support.faults import MEMORY_ERRORS, injecting, raising
from support.files import FLOATS, differences, module_for, noise, weights, write
from support.gpu import DEVICE
from support.standalone import standalone

from warmload import WarmCache, load_file, load_into
from warmload.formats.shards import find_model
from warmload.loader import load
from warmload.store.entry import BLOCK_BYTES, Entry, Excerpt
from warmload.system.raw import allocate
from warmload.timing.recorder import Recorder
from warmload.transfer import cuda, devices, page_locks
from warmload.transfer.buffers import Buffer
from warmload.transfer.pacing import FEW, MANY
from warmload.transfer.spans import BUFFER_BYTES
from warmload.transfer.writers import write_elements


@pytest.fixture
def checked_gpu(gpu):
    assert devices.upload_method(DEVICE).asynchronous
    gpu.pinned.clear()
    gpu.reset_counts()
    return gpu


@pytest.mark.parametrize("stored", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_bytes_cross_the_bus_once_from_pinned_memory_and_are_cast_on_the_gpu(checked_gpu, tmp_path, stored, dtype):
    tensors = {"odd": noise(3, dtype=torch.uint8), "scalar": noise()} | weights(dtype=stored)
    loaded = load_file(write(tmp_path / "a.safetensors", tensors, misalign=1), DEVICE, dtype)
    gpu = checked_gpu
    assert gpu.uploaded == sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    assert (gpu.blocking_uploads, gpu.pageable_uploads, gpu.casts_on_cpu, gpu.downloaded) == (0, 0, 0, 0)
    assert gpu.peak_bytes <= gpu.allocated_bytes() + BUFFER_BYTES
    assert differences(loaded, tensors, dtype) == []


def test_a_model_split_between_gpu_and_cpu_with_channels_last_cold_and_warm(checked_gpu, tmp_path):
    tensors, cache = weights(dtype=torch.float32, count=3, shape=(90, 2001, 3, 3)), WarmCache(10**9)
    path = write(tmp_path / "a.safetensors", tensors)
    for source in ("disk", "ram"):
        module = module_for(tensors, torch.float16, DEVICE).to(memory_format=torch.channels_last)
        module.w1 = torch.nn.Parameter(torch.zeros(90, 2001, 3, 3, dtype=torch.float16))
        assert load_into(module, path, cache=cache).source == source
        assert differences(module, tensors, torch.float16) == []
        assert module.w0.is_contiguous(memory_format=torch.channels_last)
    assert checked_gpu.pageable_uploads == 0


def test_an_empty_module_is_materialised_on_the_gpu(checked_gpu, tmp_path):
    module = module_for(weights(), device="meta")
    load_into(module, write(tmp_path / "a.safetensors", weights()), device=DEVICE)
    assert {parameter.device for parameter in module.parameters()} == {DEVICE}
    assert differences(module, weights()) == []


def test_a_caller_in_inference_mode_can_cast_into_an_ordinary_module(tmp_path, monkeypatch):
    # The stand-in's own tensors do not work in that mode, so its streams write to the CPU here.
    monkeypatch.setattr(load, "make_writer", lambda device: cuda.CudaWriter(device, stand_in.Gpu()))
    monkeypatch.setattr(cuda, "pinned_bytes", allocate)
    module = module_for(weights(count=1), torch.float32)
    with torch.inference_mode():
        load_into(module, write(tmp_path / "a.safetensors", weights(count=1)))
    assert differences(module, weights(count=1), torch.float32) == []


def buffers_are_reused_safely(gpu, path, monkeypatch):
    tensors = weights(count=20)  # More reads than the deepest ring has buffers.
    loaded = load_file(write(path, tensors), DEVICE)
    assert len(gpu.pinned) <= MANY + FEW
    return not differences(loaded, tensors)


def earlier_kernels_see_the_old_weights(gpu, path, monkeypatch):
    module = module_for(weights(count=1), device=DEVICE)
    module.w0.data.add_(1)  # Still queued, as the end of an image may be.
    load_into(module, write(path, weights(count=1)))
    return not differences(module, weights(count=1))


def no_upload_outlives_a_failed_load(gpu, path, monkeypatch):
    monkeypatch.setattr(Entry, "store", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        load_into(module_for(weights(), device=DEVICE), write(path, weights()), cache=WarmCache(10**9))
    return not any(stream.pending for stream in gpu.side_streams)


WAITS = {
    "event before reuse": (stand_in.Event, "synchronize", buffers_are_reused_safely),
    "side stream for earlier work": (stand_in.Stream, "wait_stream", earlier_kernels_see_the_old_weights),
    "caller for side stream": (stand_in.Stream, "synchronize", no_upload_outlives_a_failed_load),
}


@pytest.mark.parametrize("wait", WAITS)
def test_each_wait_is_made(checked_gpu, tmp_path, monkeypatch, wait):
    assert WAITS[wait][2](checked_gpu, tmp_path / "a.safetensors", monkeypatch)


@pytest.mark.parametrize("wait", WAITS)
def test_removing_any_one_wait_is_noticed(checked_gpu, tmp_path, monkeypatch, wait):
    owner, name, holds = WAITS[wait]
    real = getattr(owner, name)
    # The test's own downloads still wait, on the default stream.
    monkeypatch.setattr(owner, name, lambda self, *args: real(self) if self is checked_gpu.default_stream else None)
    assert not holds(checked_gpu, tmp_path / "a.safetensors", monkeypatch)


def test_a_gpu_that_fails_the_self_check_gets_plain_copies_and_the_panel_says_so(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(stand_in.Event, "synchronize", lambda self: None)
    module = module_for(weights(), torch.float32, DEVICE)
    report = load_into(module, write(tmp_path / "a.safetensors", weights()))
    assert differences(module, weights(), torch.float32) == []
    assert gpu.blocking_uploads == 6
    assert "self-check of fast uploads failed" in report.notes[0]
    with standalone(tmp_path) as host:
        assert "self-check of fast uploads failed" in host.manager.notices()[0]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_gpu_that_miscasts_to_fp8_gets_the_cpus_values_and_keeps_fast_uploads(gpu, monkeypatch, tmp_path, dtype):
    def without_subnormals(destination, first, values):
        if destination.dtype == dtype != values.dtype:
            values = values * (values.abs() >= torch.finfo(dtype).tiny)
        write_elements(destination, first, values)

    monkeypatch.setattr(cuda, "write_elements", without_subnormals)
    method = devices.upload_method(DEVICE)
    assert method.asynchronous
    assert "wrong values from fp32 to fp8" in method.explanation
    tensors = {"small": torch.linspace(-0.02, 0.02, 3_000_001)}
    loaded = load_file(write(tmp_path / "a.safetensors", tensors), DEVICE, dtype)
    assert differences(loaded, tensors, dtype) == []


@pytest.mark.parametrize("error", [*MEMORY_ERRORS.values(), lambda: RuntimeError("CUDA error: out of memory")])
def test_a_self_check_that_lacked_memory_is_made_again(gpu, monkeypatch, error):
    with injecting(monkeypatch, "prepare", raising(error)):
        method = devices.upload_method(DEVICE)
    assert (method.asynchronous, method.failed_check) == (False, False)
    assert devices.upload_method(DEVICE).asynchronous


def test_the_self_check_runs_once_and_leaves_the_seed_alone(gpu, tmp_path):
    path, state = write(tmp_path / "a.safetensors", {"a": noise(4)}), torch.get_rng_state()
    load_file(path, DEVICE)
    gpu.reset_counts()
    load_file(path, DEVICE)
    assert gpu.uploaded == 8
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", ["ZLUDA", "no streams"])
def test_other_devices_get_one_blocking_copy_of_each_tensor(gpu, tmp_path, monkeypatch, kind):
    if kind == "ZLUDA":
        gpu.name = "AMD Radeon RX 6800 [ZLUDA]"
    else:
        monkeypatch.setattr(devices, "cuda_runtime", lambda device: None)
    loaded = load_file(write(tmp_path / "a.safetensors", weights()), DEVICE, torch.bfloat16)
    assert (gpu.blocking_uploads, gpu.side_streams, gpu.pinned) == (6, [], [])
    assert differences(loaded, weights(), torch.bfloat16) == []


def test_refused_pinning_is_slower_but_right(checked_gpu, tmp_path):
    def refuse(nbytes):
        raise RuntimeError("CUDA error: out of memory")

    checked_gpu.pin = refuse
    module = module_for(weights(), device=DEVICE)
    report = load_into(module, write(tmp_path / "a.safetensors", weights()))
    assert differences(module, weights()) == []
    assert "refused pinned memory" in report.notes[0]


@pytest.fixture
def two_blocks(tmp_path):
    tensors = {"odd": noise(3, dtype=torch.uint8)} | weights(count=4, shape=(500, 2001, 3, 3))
    return write(tmp_path / "a.safetensors", tensors), tensors


def load_until_pinned(gpu, module, path, cache, blocks):
    for _ in range(50):  # Each load pins for as long as it lasts.
        load_into(module, path, cache=cache)
        if len(gpu.registered) >= blocks:
            return


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_pinned_entry_goes_up_without_a_copy_and_is_unpinned_on_eviction(checked_gpu, two_blocks, monkeypatch, dtype):
    (path, tensors), cache = two_blocks, WarmCache(10**9)
    load_until_pinned(checked_gpu, module_for(tensors, dtype, DEVICE), path, cache, blocks=2)
    assert sum(checked_gpu.registered.values()) == cache.held_bytes
    monkeypatch.delattr(Buffer, "holding")
    module = module_for(tensors, dtype, DEVICE)
    checked_gpu.reset_counts()
    assert load_into(module, path, cache=cache).source == "ram"
    assert (checked_gpu.pageable_uploads, checked_gpu.uploaded) == (0, cache.held_bytes)
    assert differences(module, tensors, dtype) == []
    cache.clear()
    assert checked_gpu.registered == {}


@pytest.mark.parametrize("obstacle", ["our limit", "the system"])
def test_blocks_that_cannot_be_pinned_go_through_the_ring(checked_gpu, two_blocks, monkeypatch, obstacle):
    if obstacle == "our limit":
        gc.collect()  # Other tests' caches count towards the limit.
        ram = 4 * (page_locks.locked_bytes() + BLOCK_BYTES)
        monkeypatch.setattr("warmload.transfer.page_locks.measure_memory", lambda: SimpleNamespace(total=ram))
    else:
        register = checked_gpu.cudaHostRegister
        checked_gpu.cudaHostRegister = lambda *args: 2 if checked_gpu.registered else register(*args)
    (path, tensors), cache = two_blocks, WarmCache(10**9)
    load_until_pinned(checked_gpu, module_for(tensors, device=DEVICE), path, cache, blocks=1)
    for _ in range(3):
        module = module_for(tensors, device=DEVICE)
        checked_gpu.reset_counts()
        load_into(module, path, cache=cache)
        assert (differences(module, tensors), checked_gpu.pageable_uploads) == ([], 0)
    assert list(checked_gpu.registered.values()) == [BLOCK_BYTES]


def test_small_tensors_go_up_together(checked_gpu, tmp_path):
    tensors, cache = weights(count=300, shape=(1000,)), WarmCache(10**9)
    cache.may_pin, path = False, write(tmp_path / "a.safetensors", tensors)
    for source in "disk", "ram":
        destinations = {name: torch.empty_like(tensor, device=DEVICE) for name, tensor in tensors.items()}
        checked_gpu.reset_counts()
        load.Load(find_model(path), recorder := Recorder(""), cache).fill(destinations)
        assert (recorder.source, checked_gpu.pageable_uploads, checked_gpu.blocking_uploads) == (source, 0, 0)
        assert checked_gpu.copy_calls == 1
        assert differences(destinations, tensors) == []


def test_pages_that_are_not_locked_are_copied_by_several_threads_ahead_of_the_upload(
    checked_gpu, two_blocks, monkeypatch
):
    (path, tensors), cache = two_blocks, WarmCache(10**9)
    cache.may_pin = False
    load_into(module_for(tensors, device=DEVICE), path, cache=cache)
    holding, all_copying, arrivals = Buffer.holding, threading.Barrier(6, timeout=10), itertools.count()

    def copy_together(buffer, raw):
        if next(arrivals) < all_copying.parties:
            all_copying.wait()
        return holding(buffer, raw)

    monkeypatch.setattr(Excerpt, "depth", all_copying.parties)
    monkeypatch.setattr(Buffer, "holding", copy_together)
    module = module_for(tensors, device=DEVICE)
    checked_gpu.pinned.clear()
    checked_gpu.reset_counts()
    assert load_into(module, path, cache=cache).source == "ram"
    assert (checked_gpu.uploaded, checked_gpu.pageable_uploads) == (cache.held_bytes, 0)
    assert all_copying.parties <= len(checked_gpu.pinned) <= all_copying.parties + FEW
    assert differences(module, tensors) == []


def test_the_self_check_covers_the_upload_of_a_whole_span(gpu, monkeypatch):
    def upload_the_first(writer, runs, raw):
        first = runs._replace(targets=runs.targets[:1], counts=runs.counts[:1])
        return upload(writer, first, raw[: runs.counts[0] * runs.dtype.itemsize])

    upload = cuda.CudaWriter.upload
    monkeypatch.setattr(cuda.CudaWriter, "upload", upload_the_first)
    assert devices.upload_method(DEVICE).failed_check
