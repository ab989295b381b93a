"""Which models the cache keeps, whole or in part."""

import random

import pytest
import torch
from support.files import differences, module_for, weights, write
from support.memory import Machine

from warmload import WarmCache, load_into
from warmload.formats.weight_file import WeightFile
from warmload.loader.load import Load
from warmload.store.ram import RamStore
from warmload.system.identity import FileIdentity
from warmload.timing.recorder import Recorder
from warmload.transfer.spans import SPAN_BYTES

SIZE = 64 * 64 * 2
LARGE = 6 * 1200 * 2048 * 2


def small(seed):
    return weights(seed, count=1, shape=(64, 64))


@pytest.fixture
def paths(tmp_path):
    return [write(tmp_path / f"{seed}.safetensors", small(seed)) for seed in range(12)]


def hits(cache, paths, order):
    module = module_for(small(0))
    return [load_into(module, paths[index], cache=cache).source == "ram" for index in order]


def warm(cache):
    return {int(file.path.stem) for file, _ in cache.contents()}


@pytest.mark.parametrize(("fit", "models"), [(1, 2), (2, 3), (3, 4), (4, 6), (8, 9), (8, 11)])
def test_a_rotation_of_more_models_than_fit_hits_as_often_as_it_can(paths, fit, models):
    found = hits(WarmCache(fit * SIZE), paths, list(range(models)) * 8)
    assert sum(found[3 * models :]) == 5 * fit
    assert fit / models >= 0.5


@pytest.mark.parametrize("favourites", [[7, 8, 9], [0, 1, 2], [1, 2, 3], [3]])
def test_the_cache_follows_the_user_from_a_rotation_to_new_favourites(paths, favourites):
    cache = WarmCache(3 * SIZE)
    hits(cache, paths, [0, 1, 2, 3] * 20 + favourites * 2)
    assert all(hits(cache, paths, favourites))


def test_a_model_from_long_ago_is_kept_at_once(paths):
    assert hits(WarmCache(2 * SIZE), paths, [0, 1, 2, 3, 4, 1, 5, 1])[-1]


def test_no_load_pushes_out_a_pinned_model_and_a_lower_budget_takes_it_last(paths):
    cache = WarmCache(2 * SIZE)
    cache.pinned = frozenset(paths[:1])
    hits(cache, paths, range(6))
    assert warm(cache) == {0, 5}
    cache.budget_bytes = SIZE
    hits(cache, paths, [6, 6])
    assert warm(cache) == {0}
    cache.budget_bytes = 0
    assert warm(cache) == set()


def test_a_pinned_model_does_not_give_way_to_one_that_is_in_use(paths):
    cache = WarmCache(2 * SIZE)
    cache.pinned = frozenset(paths[:1])
    hits(cache, paths, [0, 1])
    with cache.lease(WeightFile.read(FileIdentity.of(paths[1])), {"w0": torch.float16}):
        cache.budget_bytes = SIZE
    assert warm(cache) == {0}


def test_a_model_that_fits_in_part_is_read_in_part_and_grows_with_the_budget(tmp_path, small_blocks):
    path, cache = write(tmp_path / "a.safetensors", weights()), WarmCache(4 * SPAN_BYTES)
    shares = []
    for budget in (4 * SPAN_BYTES, 4 * SPAN_BYTES, 3 * SPAN_BYTES, LARGE, LARGE):
        cache.budget_bytes = budget
        report = load_into(module := module_for(weights()), path, cache=cache)
        assert differences(module, weights()) == []
        shares.append((report.source, 6 * report.bytes_read // LARGE, len(cache.contents())))
    assert shares == [("disk", 6, 0), ("disk", 3, 0), ("disk", 4, 0), ("disk", 4, 1), ("ram", 0, 1)]


def test_a_model_gives_way_only_as_far_as_it_must(tmp_path, small_blocks):
    first, second = (write(tmp_path / f"{seed}.safetensors", weights(seed)) for seed in (1, 2))
    cache, module = WarmCache(LARGE + 4 * SPAN_BYTES), module_for(weights())
    assert [load_into(module, path, cache=cache).bytes_read for path in (first, second, first)] == [
        LARGE,
        LARGE,
        LARGE // 2,
    ]
    assert differences(module, weights(1)) == []


def test_any_mixture_of_budgets_and_precisions_gives_the_files_bits(tmp_path, small_blocks):
    chance, cache = random.Random(4), WarmCache(0)
    models = [weights(seed, dtype, 9, (701, 999)) for seed, dtype in enumerate([torch.float16, torch.float32] * 2)]
    paths = [write(tmp_path / f"{index}.safetensors", tensors, misalign=index) for index, tensors in enumerate(models)]
    partial_loads = 0
    for _ in range(120):
        if chance.random() < 0.3:
            cache.budget_bytes = chance.randrange(50 * 10**6)
            cache.pinned = frozenset(chance.sample(paths, 1))
        index, dtype = chance.randrange(4), chance.choice([torch.float16] * 4 + [torch.bfloat16, torch.float32])
        report = load_into(module := module_for(models[index], dtype), paths[index], cache=cache)
        assert differences(module, models[index], dtype) == []
        assert cache.held_bytes <= cache.budget_bytes
        partial_loads += any("part that is in RAM" in phase.name for phase in report.phases)
    assert partial_loads > 5


def test_a_part_that_was_read_ahead_serves_a_load_that_wants_fewer_tensors(tmp_path, small_blocks):
    path, cache = write(tmp_path / "a.safetensors", weights()), WarmCache(6 * SPAN_BYTES)
    Load(FileIdentity.of(path), Recorder(""), cache).prefetch(list(weights()))
    fewer = dict(list(weights().items())[1:])
    report = load_into(module := module_for(fewer), path, cache=cache)
    assert (differences(module, fewer), report.bytes_read) == ([], LARGE // 6)


def test_a_model_built_in_passes_reads_again_only_what_had_to_give_way(tmp_path, small_blocks, monkeypatch):
    path, store, recorder = write(tmp_path / "a.safetensors", weights()), RamStore(), Recorder("")
    machine = Machine(monkeypatch, store, LARGE)
    store.refresh_budget()
    load = Load(FileIdentity.of(path), recorder, store)
    load.prefetch(names := list(weights()))
    recorder.bytes_read, model = 0, {name: torch.empty_like(tensor) for name, tensor in weights().items()}
    for part in (names[:1], names[1:]):
        load.fill({name: model[name] for name in part}, keep=names, are_new=True)
        machine.room -= LARGE // 6 * len(part)
    assert (differences(model, weights()), store.held_bytes) == ([], 0)
    assert 0 < recorder.bytes_read <= LARGE // 3
