"""The same promises on a real GPU: `python run.py test -m gpu`."""

import pytest
import torch
from support.files import FLOATS, differences, module_for, noise, weights, write

from warmload import WarmCache, load_file, load_into
from warmload.common.units import MIB
from warmload.formats.weight_file import WeightFile
from warmload.system.identity import FileIdentity
from warmload.transfer import cuda
from warmload.transfer.devices import default_device, upload_method

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA or ROCm GPU")]


def test_the_self_check_passes():
    method = upload_method(default_device())
    assert not method.failed_check, method.explanation


@pytest.mark.parametrize("stored", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_gpu_casts_as_the_cpu_does(tmp_path, stored, dtype):
    tensors = {"odd": noise(3, dtype=torch.uint8), "scalar": noise()} | weights(dtype=stored, count=20)
    loaded = load_file(write(tmp_path / "a.safetensors", tensors, misalign=1), "cuda", dtype)
    assert all(tensor.is_cuda for tensor in loaded.values())
    assert differences(loaded, tensors, dtype) == []


@pytest.mark.parametrize("stored", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_the_gpu_casts_every_fp16_number_to_fp8_as_the_cpu_does(tmp_path, stored, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    tensors = {"all": values[values.isfinite()].to(stored)}
    assert differences(load_file(write(tmp_path / "a.safetensors", tensors), "cuda", dtype), tensors, dtype) == []


def test_switching_behind_a_busy_stream_in_place_and_in_little_vram(tmp_path):
    models = [weights(seed, torch.float32, count=12, shape=(300, 2001, 3, 3)) for seed in range(2)]
    paths = [write(tmp_path / f"{seed}.safetensors", tensors) for seed, tensors in enumerate(models)]
    module, cache = module_for(models[0], torch.float16, "cuda").to(memory_format=torch.channels_last), WarmCache(10**9)
    torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_allocated()
    for seed, source in [(0, "disk"), (1, "disk"), (0, "ram"), (1, "ram")]:
        torch.cuda._sleep(500_000_000)
        module.w0.data.add_(1)
        assert load_into(module, paths[seed], cache=cache).source == source
        assert differences(module, models[seed], torch.float16) == []
    assert torch.cuda.max_memory_allocated() - resident < 64 * MIB


def test_an_empty_module_is_materialised_on_the_gpu(tmp_path):
    module = module_for(weights(), device="meta")
    load_into(module, write(tmp_path / "a.safetensors", weights()), device="cuda")
    assert all(parameter.is_cuda for parameter in module.parameters())
    assert differences(module, weights()) == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_cache_is_pinned_serves_the_gpu_and_is_unpinned_on_eviction(tmp_path, dtype):
    tensors, cache = weights(count=12, shape=(500, 2001, 3, 3)), WarmCache(10**9)
    path = write(tmp_path / "a.safetensors", tensors)
    for _ in range(2):  # The second round's blocks are likely to get the first one's addresses.
        for _ in range(12):
            module = module_for(tensors, dtype, "cuda")
            load_into(module, path, cache=cache)
            assert differences(module, tensors, dtype) == []
        with cache.lease(WeightFile.read(FileIdentity.of(path)), {}) as lease:
            entry = lease.entry
            assert all(block.is_pinned() for block in entry.blocks)
            views = [block.detach() for block in entry.blocks]
        cache.clear()
        assert not any(view.is_pinned() for view in views)
        del views


def test_a_refusal_to_pin_fails_no_later_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "_FOR_EVERY_GPU", 1 << 20)  # No such flag.
    module = module_for(weights(), torch.float32, "cuda")
    load_into(module, write(tmp_path / "a.safetensors", weights()), cache=WarmCache(10**9))
    assert differences(module, weights(), torch.float32) == []
    assert torch.ones(3, device="cuda").sum().item() == 3
