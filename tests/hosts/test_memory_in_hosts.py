"""What stays warm and what gives way, in the stand-in of each web UI."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from support import any_host
from support.gpu import DEVICE
from support.memory import Machine
from support.waiting import wait_until

from warmload.loader import keeping

A, B = "a.safetensors", "b.safetensors"

pytestmark = [pytest.mark.parametrize("kind", any_host.KINDS), pytest.mark.usefixtures("short_waits")]


@pytest.fixture
def models(tmp_path, kind):
    (tmp_path / "models").mkdir()
    for seed, name in enumerate((A, B)):
        (tmp_path / "models" / name).write_bytes(any_host.content(kind, seed))
    return tmp_path / "models"


@contextmanager
def with_room_for_one(kind, models, first):
    with any_host.start(kind, models, first) as host:
        host.set(warmload_ram_budget=str(1.2 * (models / A).stat().st_size / 1e9))
        yield host


def wait_for(host, name):
    wait_until(lambda: name in host.adapter.host.manager.warm_names() and not host.adapter.service.prefetcher.jobs())


@pytest.mark.parametrize("is_fast", [False, True])
def test_two_models_with_room_for_one_are_warm_and_give_stocks_images(kind, models, monkeypatch, is_fast):
    expected = {name: any_host.stock_image(kind, seed) for seed, name in enumerate((A, B))}
    monkeypatch.setattr(keeping, "_SMALL_BYTES", 0)
    monkeypatch.setattr(keeping, "is_fast_to_read", lambda file: is_fast)
    with with_room_for_one(kind, models, A) as host:
        assert any_host.switch(host, B) == expected[B]
        for name in (A, B, A):
            wait_for(host, name)
            assert (any_host.switch(host, name), host.last_load.source) == (expected[name], "ram")


def test_switched_off_it_reads_nothing_before_it_must(kind, models, reads):
    with with_room_for_one(kind, models, A) as host:
        host.set(warmload_read_ahead=False)
        unasked = []
        reads.before = lambda name: host.adapter.service.is_loading() or unasked.append(name)
        for name in (B, A, B):
            host.select(name)
            assert host.adapter.service.prefetcher.jobs() == []
            host.draw(refiner_checkpoint=None)
        assert unasked == []


def test_the_cache_gives_way_before_the_web_ui_moves_weights_into_ram(kind, models, monkeypatch, gpu):
    with any_host.start(kind, models, A) as host:
        store = host.adapter.service.store
        host.adapter.host.manager.stop()
        host.set(warmload_ram_budget="Automatic")
        Machine(monkeypatch, store, store.held_bytes + 1000)
        module = torch.nn.Linear(100, 100, device="meta").to_empty(device=DEVICE)
        store.refresh_budget()
        assert store.held_bytes
        if kind == "a1111":
            module.lowvram = False
            host.sd_models.send_model_to_cpu(module)
        else:
            loaded = host.module(host.adapter.spec.memory_manager).LoadedModel(SimpleNamespace(model=module))
            loaded.may_move = True
            loaded.model_unload()
        assert store.held_bytes == 0
