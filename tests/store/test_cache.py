import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest
import torch
from support.files import differences, module_for, noise, replace_with_older, weights, write

from warmload import WarmCache, load_into
from warmload.formats.weight_file import WeightFile
from warmload.loader import run
from warmload.store import ram
from warmload.system.identity import FileIdentity
from warmload.transfer.spans import SPAN_BYTES
from warmload.transfer.transfer import Transfer

SIZE = 2 * 64 * 64 * 2


def small(seed=0, dtype=torch.float16):
    return weights(seed, dtype, count=2, shape=(64, 64))


@pytest.fixture
def paths(tmp_path):
    return [write(tmp_path / f"{seed}.safetensors", small(seed)) for seed in range(3)]


def sources(cache, paths, order):
    module, found = module_for(small()), []
    for seed in order:
        found.append(load_into(module, paths[seed], cache=cache).source)
        assert differences(module, small(seed)) == []
        assert cache.held_bytes <= cache.budget_bytes
    return found


def test_a_warm_load_does_not_open_the_file(paths, monkeypatch):
    cache = WarmCache(2 * SIZE)
    assert sources(cache, paths, [0, 1]) == ["disk", "disk"]
    monkeypatch.delattr(run, "FileSource")
    monkeypatch.delattr(WeightFile, "read")
    assert sources(cache, paths, [0, 1]) == ["ram", "ram"]
    assert load_into(module_for(small()), paths[0], cache=cache).bytes_read == 0


def test_the_least_recently_used_goes_first(paths):
    assert sources(WarmCache(2 * SIZE), paths, [0, 1, 0, 2, 0, 1]) == ["disk", "disk", "ram", "disk", "ram", "disk"]


def test_a_model_over_the_budget_streams_through_and_evicts_nothing(paths, tmp_path):
    cache, large = WarmCache(SIZE), weights(count=1)
    sources(cache, paths, [0])
    report = load_into(module := module_for(large), write(tmp_path / "large.safetensors", large), cache=cache)
    assert differences(module, large) == []
    assert "does not fit" in report.notes[0]
    assert sources(cache, paths, [0]) == ["ram"]


def test_ram_that_the_system_refuses_costs_only_the_caching(paths, monkeypatch):
    def refuse(nbytes):
        raise MemoryError

    monkeypatch.setattr(ram, "allocate", refuse)
    assert sources(WarmCache(SIZE), paths, [0, 0]) == ["disk", "disk"]


def test_changing_the_model_does_not_change_the_cache(paths):
    cache, module = WarmCache(SIZE), module_for(small(), device="meta")
    for _ in range(3):
        load_into(module, paths[0], cache=cache)
        assert differences(module, small()) == []
        module.w0.data.add_(1)


def test_a_replaced_file_is_reloaded_even_if_older(paths):
    cache, module = WarmCache(3 * SIZE), module_for(small())
    load_into(module, paths[0], cache=cache)
    replace_with_older(paths[0], small(9))
    assert load_into(module, paths[0], cache=cache).source == "disk"
    assert differences(module, small(9)) == []
    assert cache.held_bytes == SIZE


def test_a_narrowed_entry_never_serves_another_precision(tmp_path):
    tensors, cache = small(dtype=torch.float32), WarmCache(10**6)
    path = write(tmp_path / "a.safetensors", tensors)
    turns = [(torch.float16, "disk"), (torch.float16, "ram"), (torch.bfloat16, "disk"), (torch.float32, "disk")]
    for dtype, source in [*turns, (torch.bfloat16, "ram")]:
        module = module_for(tensors, dtype)
        assert load_into(module, path, cache=cache).source == source
        assert differences(module, tensors, dtype) == []


def test_each_tensor_is_kept_no_wider_than_its_own_destination(tmp_path):
    tensors, cache = small(dtype=torch.float32), WarmCache(10**6)
    module = module_for({"w0": tensors["w0"].half(), "w1": tensors["w1"]})
    load_into(module, write(tmp_path / "a.safetensors", tensors), cache=cache)
    assert cache.held_bytes == 64 * 64 * (2 + 4)


def test_a_module_that_needs_more_tensors_goes_back_to_the_file(paths):
    cache = WarmCache(3 * SIZE)
    load_into(module_for({"w0": small()["w0"]}), paths[0], cache=cache)
    assert sources(cache, paths, [0, 0]) == ["disk", "ram"]
    assert cache.held_bytes == SIZE


def test_threads_can_share_a_cache_that_is_too_small(paths):
    cache = WarmCache(2 * SIZE)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda first: sources(cache, paths, [first, first, (first + 1) % 3] * 10), range(3)))
    assert {source for turns in found for source in turns} == {"disk", "ram"}


def test_a_load_that_fails_while_another_looks_up_a_file_leaves_nothing_warm(paths):
    cache, file = WarmCache(SIZE), FileIdentity.of(paths[0])
    is_filling, may_fail = threading.Event(), threading.Event()

    def load():
        with cache.lease(WeightFile.read(file), wanted := {"w0": torch.float16}, wanted):
            is_filling.set()
            may_fail.wait(10)
            raise OSError

    class SlowToCompare:
        @property
        def path(self):
            may_fail.set()
            wait([failing], timeout=0.2)
            return paths[1]

        marks = file.marks._replace(changed_ns=-1)

    with ThreadPoolExecutor(1) as pool:
        failing = pool.submit(load)
        assert is_filling.wait(10)
        cache.find(SlowToCompare())
    assert isinstance(failing.exception(), OSError)
    assert cache.contents() == []


def test_tensors_lie_across_blocks_and_eviction_returns_the_memory(tmp_path):
    tensors = {"bytes": noise(3, dtype=torch.uint8)} | weights(count=3, shape=(7001, 3001))
    path, cache, module = write(tmp_path / "a.safetensors", tensors), WarmCache(10**9), module_for(tensors)
    load_into(module_for(tensors), path, cache=cache)
    assert load_into(module, path, cache=cache).source == "ram"
    assert differences(module, tensors) == []

    held, before = cache.held_bytes, psutil.Process().memory_info().rss
    cache.budget_bytes = 0
    assert before - psutil.Process().memory_info().rss > 0.9 * held


def test_evicted_blocks_are_reused_without_mixing(tmp_path, monkeypatch, small_blocks):
    allocate, allocated = ram.allocate, []
    monkeypatch.setattr(ram, "allocate", lambda nbytes: allocated.append(nbytes) or allocate(nbytes))
    cache, module = WarmCache(30 * 10**6), module_for(weights())
    for seed in (1, 2):
        path = write(tmp_path / f"{seed}.safetensors", weights(seed))
        assert [load_into(module, path, cache=cache).source for _ in range(2)] == ["disk", "ram"]
        assert differences(module, weights(seed)) == []
    assert allocated.count(SPAN_BYTES) == 7


@pytest.mark.parametrize("is_warm", [False, True])
def test_the_cache_gives_way_in_the_middle_of_a_load(tmp_path, small_blocks, monkeypatch, is_warm):
    path, cache, write_span = write(tmp_path / "a.safetensors", weights()), WarmCache(10**9), Transfer.write
    if is_warm:
        load_into(module_for(weights()), path, cache=cache)
    held = []

    def give_way(*args):
        cache.budget_bytes = 3 * SPAN_BYTES
        held.append(cache.held_bytes)
        write_span(*args)

    monkeypatch.setattr(Transfer, "write", give_way)
    for source in ("ram" if is_warm else "disk", "disk"):
        report = load_into(module := module_for(weights()), path, cache=cache)
        assert (report.source, differences(module, weights()), set(held)) == (source, [], {3 * SPAN_BYTES})
    assert report.bytes_read < report.bytes_loaded


def test_a_replacement_with_the_same_size_and_date_is_noticed(paths):
    cache, status = WarmCache(SIZE), paths[0].stat()
    sources(cache, paths, [0])
    time.sleep(0.02)  # Longer than a tick of the file system's clock.
    os.replace(paths[1], paths[0])
    os.utime(paths[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_into(module_for(small()), paths[0], cache=cache).source == "disk"


def test_a_negative_budget_is_refused():
    with pytest.raises(ValueError, match="negative"):
        WarmCache(-1)
