"""A checkpoint with its text encoder and VAE as one model, in the stand-ins of Forge and Neo."""

import json
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fastapi.testclient import TestClient
from safetensors.torch import save_file
from support import forks
from support.files import noise, write, write_gguf, write_shards
from support.forks import checkpoint, part
from support.standalone import standalone
from support.waiting import wait_until

from warmload import CheckpointError
from warmload.formats.shards import find_model
from warmload.manager import manager as manager_module
from warmload.manager import modules as modules_module
from warmload.manager.errors import RefusedError
from warmload.manager.modules import Modules
from warmload.manager.service import Service

A, B, C, WHOLE, T5, OTHER_T5, AE = (f"{name}.safetensors" for name in ("a", "b", "c", "whole", "t5", "other-t5", "ae"))
CLIP, VAE = "cond_stage_model.", "first_stage_model."
BARE_BYTES, T5_BYTES, AE_BYTES = 768_000, 602_968, 73_728
MODEL_BYTES = BARE_BYTES + T5_BYTES + AE_BYTES

pytestmark = pytest.mark.usefixtures("short_waits")
each_forge = pytest.mark.parametrize("kind", ["forge", "neo"])


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setattr(manager_module, "_SECONDS_BETWEEN_LOOKS", 0)
    for folder in ("models", "modules", "warmload-state"):
        (tmp_path / folder).mkdir()
    for seed, name in enumerate((A, B, C)):
        write(tmp_path / "models" / name, checkpoint(seed, without=(CLIP, VAE)))
    write(tmp_path / "models" / WHOLE, checkpoint(3))
    for seed, (name, prefix) in enumerate([(T5, CLIP), (OTHER_T5, CLIP), (AE, VAE)], 10):
        write(tmp_path / "modules" / name, part(seed, prefix))
    return tmp_path / "models"


def module(models, name):
    return models.parent / "modules" / name


def chosen(models, *names):
    return {"forge_additional_modules": [str(module(models, name)) for name in names]}


@contextmanager
def fork(kind, models):
    """Each start has the same state folder."""

    def keep_state(host):
        host.paths.data_path = str(models.parent)

    with forks.start(kind, models, prepare=keep_state) as host:
        host.client = TestClient(host.serve())
        host.manager = host.adapter.host.manager
        host.manager.catalog.wait_until_known(60)
        yield host


@contextmanager
def restarted(models, budget=10**8, **remembered):
    """The manager alone, which finds what an earlier run has left."""
    state = models.parent / "warmload-state"
    for stem, names in remembered.items():
        Modules(Service(), state).remember(f"{stem}.safetensors", [module(models, name) for name in names])
    with standalone(models, budget=budget, state=state) as host:
        yield host.manager


def in_ram(manager):
    wait_until(lambda: not manager.service.prefetcher.jobs())
    return {file.path.name for file, _ in manager.service.store.contents()}


def row(manager, name):
    return manager.rows([manager.listed(name)])[0]


def hold(manager, path):
    manager.service.held_files = frozenset([find_model(path)])


# Remembering


@each_forge
def test_a_pin_warms_the_modules_of_the_last_use_after_a_restart(kind, models, reads):
    with fork(kind, models) as host:
        host.switch(A, **chosen(models, OTHER_T5, AE))
        expected = host.switch(A, **chosen(models, T5, AE))
        host.switch(WHOLE, **chosen(models))
        host.manager.pin(A)
    with fork(kind, models) as host:
        wait_until(lambda: host.manager.warm_names() == [A])
        assert in_ram(host.manager) == {A, T5, AE}
        listed = {each["name"]: each for each in host.client.get("/warmload/v1/models").json()}
        assert [(each["name"], each["state"]) for each in listed[A]["modules"]] == [(T5, "warm"), (AE, "warm")]
        assert (listed[A]["state"], listed[A]["ram_bytes"], listed[WHOLE]["modules"]) == ("warm", MODEL_BYTES, [])
        sizes = [path.stat().st_size for path in (models / A, module(models, T5), module(models, AE))]
        assert (listed[A]["size"], listed[A]["total_size"]) == (sizes[0], sum(sizes))
        reads.clear()
        assert (host.switch(A, **chosen(models, T5, AE)), host.last_load.source, reads) == (expected, "ram", [])


def test_a_pin_moves_to_new_modules_and_a_failed_load_changes_nothing(models):
    with fork("forge", models) as host:
        host.switch(A, **chosen(models, T5, AE))
        host.manager.pin(A)
        with pytest.raises(CheckpointError):
            host.switch(A, **chosen(models, AE))
        assert {path.name for path in host.manager.service.store.pinned} == {A, T5, AE}
        host.switch(A, **chosen(models, OTHER_T5, AE))
        assert {path.name for path in host.manager.service.store.pinned} == {A, OTHER_T5, AE}


def test_a_module_in_shards_is_read_on_selection_remembered_and_preloaded(models):
    index = write_shards(module(models, "t5-xxl"), part(10, CLIP), count=2)
    with fork("forge", models) as host:
        entry = host.module("modules_forge.main_entry")
        alias = entry.find_files_with_extensions(str(index.parents[1]), [])["t5-xxl (shards).safetensors"]
        host.select(A, forge_additional_modules=[alias, str(module(models, AE))])
        assert in_ram(host.manager) == {A, index.name, AE}
        host.draw()
    with restarted(models) as manager:
        manager.preload(A)
        assert in_ram(manager) == {A, index.name, AE}
        assert [(each.name, each.shards) for each in row(manager, A).modules] == [("t5-xxl", 2), (AE, 0)]


def test_a_module_is_listed_with_its_role_family_and_quantisation(models):
    norms = {"model.layers.0.input_layernorm.weight": noise(2560), "model.layers.0.self_attn.q_norm.weight": noise(128)}
    layer = {"mlp.weight": noise(256, 256).to(torch.float8_e4m3fn), "mlp.scale_weight": noise(1)}
    save_file(norms | layer, module(models, T5))
    with restarted(models, a=[T5]) as manager:
        (shown,) = row(manager, A).modules
        assert (shown.role, shown.architecture) == ("text encoder", "Qwen 3 4B")
        assert shown.precision.startswith("scaled fp8_e4m3fn")


def test_gguf_files_are_pinned_and_loaded_from_ram(models):
    for path in (models / "d.gguf", module(models, "t5.gguf")):
        write_gguf(path, {"weight": (8, (100, 32), bytes(range(34)) * 100)})
    with restarted(models) as manager:
        manager.remember_modules("d.gguf", [module(models, "t5.gguf")])
        manager.pin("d.gguf")
        assert in_ram(manager) == {"d.gguf", "t5.gguf"}
        shown = row(manager, "d.gguf")
        assert (shown.state, shown.warning, shown.conversion) == ("warm", None, None)
        assert shown.precision == shown.modules[0].precision == "GGUF Q8_0"
        manager.host.switch("d.gguf")
        assert manager.service.log.reports[0].source == "ram"


def test_the_modules_follow_a_renamed_checkpoint(models):
    with restarted(models, a=[T5]) as manager:
        manager.pin(A)
        wait_until(lambda: manager._upkeep._follower.seen)
        (models / A).rename(models / "new.safetensors")
        wait_until(lambda: manager.pins.names == ("new.safetensors",))
    with restarted(models) as manager:
        assert [manager.modules.paths_of(name) for name in (A, "new.safetensors")] == [(), (module(models, T5),)]


def test_format_1_opens_whole(tmp_path):
    state = shutil.copytree(Path(__file__).parents[1] / "support" / "stored" / "1", tmp_path / "state")
    paths = Modules(Service(), state).paths_of("z/turbo.safetensors")
    assert [path.name for path in paths] == ["模型.safetensors", "ae.safetensors"]


@pytest.mark.parametrize("data", [[], {A: T5}, {A: [1]}, {A: ["\0"]}, None])
def test_a_damaged_file_means_that_nothing_is_remembered(models, data):
    (models.parent / "warmload-state" / "modules.json").write_text(json.dumps({"version": 1, "data": data}))
    with restarted(models) as manager:
        manager.pin(A)
        assert (in_ram(manager), row(manager, A).state) == ({A}, "warm")
        assert "modules.json was damaged" in manager.notices()[0]


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_module_that_cannot_be_read_is_skipped_until_it_is_back(models, harm, caplog):
    harm(module(models, T5))
    with restarted(models, a=[T5, AE]) as manager:
        manager.pin(A)
        assert in_ram(manager) == {A, AE}
        shown = row(manager, A)
        assert (shown.state, shown.warning, [each.name for each in shown.modules]) == ("warm", None, [AE])
        assert (manager.notices(), caplog.text) == ([], "")
        write(module(models, T5), part(20, CLIP))
        wait_until(lambda: len(row(manager, A).modules) == 2 and in_ram(manager) == {A, T5, AE})


def test_a_replaced_module_is_cold(models):
    with restarted(models, a=[T5]) as manager:
        manager.preload(A)
        assert in_ram(manager) == {A, T5}
        write(module(models, T5), part(20, CLIP) | {"more": noise(4)})
        assert (row(manager, A).state, row(manager, A).ram_bytes, manager.warm_names()) == ("cold", BARE_BYTES, [])


def test_a_module_on_a_stalled_drive_holds_up_no_other_file(models, monkeypatch):
    def stalling(path):
        if path.name == T5:
            asked.append(path)
            answers.wait()
        return find_model(path)

    with restarted(models, a=[T5, AE]) as manager:
        answers, asked = threading.Event(), []
        monkeypatch.setattr(modules_module, "find_model", stalling)
        monkeypatch.setattr(modules_module, "_SECONDS_FOR_A_LOOK", 0.01)
        try:
            wait_until(lambda: row(manager, A).modules)
            manager.preload(A)
            assert (in_ram(manager), len(asked)) == ({A, AE}, 1)
        finally:
            answers.set()


# Room


def test_a_shared_file_counts_once_and_stays_while_another_model_needs_it(models):
    with restarted(models, MODEL_BYTES + BARE_BYTES, a=[T5, AE], b=[T5, AE], c=[OTHER_T5, AE]) as manager:
        manager.pin(A)
        manager.pin(B)
        assert (in_ram(manager), manager.notices()) == ({A, B, T5, AE}, [])
        with pytest.raises(RefusedError, match=r"needs 1 MB with its modules, .* other pins take 2 MB"):
            manager.preload(C)
        assert (row(manager, C).ram_bytes, row(manager, C).evictable_bytes) == (AE_BYTES, 0)
        manager.unpin(A)
        manager.evict(A)
        assert (in_ram(manager), manager.warm_names()) == ({B, T5, AE}, [B])
        manager.unpin(B)
        manager.evict(A)
        assert manager.warm_names() == [B]
        manager.evict(B)
        assert in_ram(manager) == set()


def test_a_preload_pushes_out_another_model_and_not_its_own_older_file(models):
    with restarted(models, MODEL_BYTES + BARE_BYTES, a=[T5, AE], b=[T5, AE]) as manager:
        for name in (A, C, B):
            manager.preload(name)
            in_ram(manager)
        assert manager.warm_names() == [B, C]


@each_forge
def test_a_selection_that_is_too_large_keeps_what_it_has_read(kind, models):
    with fork(kind, models) as host:
        host.set(warmload_ram_budget="0.001")
        host.select(A, **chosen(models, T5, AE))
        assert in_ram(host.manager) == {A, AE}
        host.draw()
        assert in_ram(host.manager) == {A, AE}


def test_a_module_that_the_running_model_holds_is_warm_without_a_read(models, reads):
    with restarted(models, BARE_BYTES + AE_BYTES, b=[T5, AE]) as manager:
        hold(manager, module(models, T5))
        for action in (manager.preload, manager.pin):
            action(B)
            assert (in_ram(manager), manager.warm_names(), manager.notices()) == ({B, AE}, [B], [])
        assert (T5 in reads, row(manager, B).modules[0].state) == (False, "active")
        manager.service.held_files = frozenset()
        assert row(manager, B).state == "cold"


def test_with_room_a_pin_also_keeps_what_the_running_model_holds(models):
    with restarted(models, b=[T5]) as manager:
        hold(manager, module(models, T5))
        manager.preload(B)
        assert in_ram(manager) == {B}
        manager.pin(B)
        assert in_ram(manager) == {path.name for path in manager.service.store.pinned} == {B, T5}


def test_a_held_module_gives_its_room_to_the_next_checkpoint(models):
    with restarted(models, 2 * BARE_BYTES, a=[T5], b=[T5]) as manager:
        manager.preload(A)
        assert in_ram(manager) == {A, T5}
        hold(manager, module(models, T5))
        manager.host.switch(A)
        manager.preload(B)
        assert (in_ram(manager), manager.warm_names()) == ({A, B}, [A, B])


def test_a_checkpoint_that_lends_its_text_encoder_is_read_only_that_far_and_stays_cold(models):
    with restarted(models) as manager:
        manager.remember_modules(A, [models / WHOLE])
        manager.preload(A)
        in_ram(manager)
        assert (manager.warm_names(), row(manager, A).ram_bytes) == ([A], BARE_BYTES + T5_BYTES)
        assert row(manager, A).modules[0].role == "text encoder"
        manager.preload(WHOLE)
        in_ram(manager)
        assert manager.warm_names() == [A, WHOLE]


# Reading ahead


@each_forge
@pytest.mark.usefixtures("no_guesses")
def test_a_change_of_module_does_not_restart_the_checkpoints_read(kind, models, reads):
    with fork(kind, models) as host:
        may_go_on = threading.Event()
        reads.before = lambda name: may_go_on.wait()
        host.select(A, **chosen(models, OTHER_T5, AE))
        wait_until(lambda: host.manager.service.prefetcher.running)
        job = host.manager.service.prefetcher.running
        host.select(A, **chosen(models, T5, AE))
        may_go_on.set()
        assert (in_ram(host.manager), job.is_cancelled, OTHER_T5 in reads) == ({A, T5, AE}, False, False)
        host.draw()
        assert host.last_load.source == "disk"
        assert host.last_load.bytes_read == pytest.approx(MODEL_BYTES, rel=0.01)


@each_forge
@pytest.mark.parametrize("own_checkpoint", [B, None])
def test_the_modules_of_a_hires_pass_are_read_ahead(kind, models, own_checkpoint):
    with fork(kind, models) as host:
        host.module("modules_forge.main_entry").module_list |= {OTHER_T5: str(module(models, OTHER_T5))}
        host.switch(A, **chosen(models, T5, AE))
        request = {"enable_hr": True, "hr_checkpoint_name": own_checkpoint}
        for names, expected in (["Use same choices"], set()), ([OTHER_T5, "unlisted"], {OTHER_T5}):
            host.draw(**request, hr_additional_modules=names, while_sampling=lambda: in_ram(host.manager))
            assert in_ram(host.manager) - {T5, AE} == {A, own_checkpoint or A} | expected


@each_forge
@pytest.mark.parametrize("fast_refiner", [False, True])
@pytest.mark.usefixtures("no_guesses")
def test_a_jobs_checkpoints_get_the_selected_modules_and_not_their_own(kind, models, reads, fast_refiner):
    with fork(kind, models) as host:
        for name in (B, C):
            host.manager.remember_modules(name, [module(models, OTHER_T5)])
        host.switch(A, refiner_fast_sd=fast_refiner, **chosen(models, T5, AE))
        host.manager.service.store.clear()
        hold(host.manager, module(models, T5))
        reads.clear()
        host.shared.state.begin()
        host.shared.state.xyz_plot_x = SimpleNamespace(axis=SimpleNamespace(label="Checkpoint name"), values=[A, C])
        host.draw(refiner_checkpoint=B, while_sampling=lambda: in_ram(host.manager))
        assert list(dict.fromkeys(reads)) == [B, AE, C]
        assert {path.name for path in host.manager.service.store._places} == {A, B, C, AE}
        host.shared.state.end()
