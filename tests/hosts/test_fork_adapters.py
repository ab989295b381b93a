"""The adapters of Forge, Neo and reForge in stand-in hosts. tests/acceptance does the same in real ones."""

import gc
import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.files import noise, write, write_shards
from support.forks import checkpoint, part, start
from support.gpu import DEVICE, needs_gpu_in_inference_mode
from support.waiting import wait_until

from warmload import CheckpointError, load_file
from warmload.loader.prefetch import PrefetchJob

A, B, FULL, BF16, V, SD2, OTHER_SD2 = (f"{n}.safetensors" for n in ("a", "b", "full", "bf16", "v", "sd2", "other-sd2"))
PICKLE, BARE = "old.ckpt", "bare.safetensors"
CLIP, VAE = "cond_stage_model.", "first_stage_model."

each_fork = pytest.mark.parametrize("kind", ["forge", "neo", "reforge"])
each_forge = pytest.mark.parametrize("kind", ["forge", "neo"])
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA or ROCm GPU")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write(folder / A, checkpoint(1), metadata={"format": "pt"})
    write(folder / B, dict(reversed(checkpoint(2).items())) | {f"{CLIP}position_ids": noise(77, dtype=torch.int64)})
    write(folder / FULL, {"model_ema.all": noise(300_000)} | checkpoint(3, dtype=torch.float32))
    write(folder / BF16, checkpoint(4, dtype=torch.bfloat16))
    write(folder / V, checkpoint(2) | {"v_pred": noise(0)})
    write(folder / SD2, checkpoint(5, width=1024))
    write(folder / OTHER_SD2, checkpoint(6, width=1024))
    torch.save(checkpoint(7), folder / PICKLE)
    write(folder / BARE, checkpoint(8, without=(CLIP, VAE)))
    write(folder / "no-encoder.safetensors", checkpoint(8, without=CLIP))
    write(folder / "kontext.safetensors", checkpoint(9))
    write(folder / "scaled.safetensors", checkpoint(10) | {"model.diffusion_model.scaled_fp8": noise(2)})
    write(folder / "lora.safetensors", {"lora_unet_a.lora_up.weight": noise(2)})
    write(folder / "alien.safetensors", checkpoint(11, without="model.") | {"model.diffusion_model.x": noise(2)})
    (folder / "cut.safetensors").write_bytes((folder / B).read_bytes()[:-1000])
    (folder / "garbage.ckpt").write_bytes(b"garbage")
    (folder / "modules").mkdir()
    write(folder / "modules" / "t5.safetensors", part(12, CLIP))
    write(folder / "modules" / "vae.safetensors", part(13, VAE))
    return folder


@pytest.fixture
def modules(models):
    return [str(models / "modules" / name) for name in ("t5.safetensors", "vae.safetensors")]


def stock_images(kind, models, steps, **setup):
    with start(kind, models, warmload=False, **setup) as host:
        return [host.switch(name, lora, **options) for name, lora, options in steps]


def finish_prefetching(host):
    wait_until(lambda: not host.adapter.service.scheduler.jobs(PrefetchJob))


@each_fork
@pytest.mark.parametrize("device", [None, pytest.param(torch.device("cuda", 0), marks=needs_gpu)], ids=["cpu", "cuda"])
def test_images_and_hashes_equal_stock(kind, models, device):
    names = [A, B, FULL, A, BF16, V, B, PICKLE, A, SD2, OTHER_SD2, SD2, A]
    steps = [(name, lora, {}) for turn, name in enumerate(names) for lora in ([1, None, 1], [1, 2], [None])[turn % 3]]
    expected = stock_images(kind, models, steps, device=device)
    with start(kind, models, device=device) as host:
        assert [host.switch(name, lora) for name, lora, _ in steps] == expected
        assert host.hashes.files_read == []
        assert host.readers.files_read == [PICKLE]


@each_fork
def test_going_back_reads_nothing_and_builds_nothing(kind, models, reads):
    with start(kind, models) as host:
        host.switch(A)
        model = host.model
        assert not host.builds_to(B)
        assert (host.last_load.source, host.model) == ("disk", model)
        reads.clear()
        assert not host.builds_to(A)
        load = host.last_load
        assert (load.source, load.bytes_read, reads) == ("ram", 0, [])
        assert sum(phase.seconds for phase in load.phases) == pytest.approx(load.seconds)
        assert kind != "reforge" or len(host.sd_models.heap_scans) == 1


@each_fork
def test_the_cache_shares_nothing_with_a_model_that_adopts_tensors(kind, models):
    with start(kind, models) as host:
        before = host.switch(A)
        with torch.inference_mode():
            host.model.forge_objects.unet.model.diffusion_model.to_k.weight.zero_()
        host.switch(B)
        assert host.switch(A) == before


@each_fork
@needs_gpu_in_inference_mode
def test_resident_weights_cross_the_bus_once_and_the_first_upload_is_timed(kind, models, gpu):
    (expected,) = stock_images(kind, models, [(B, None, {})])
    nbytes = sum(tensor.numel() * 2 for tensor in checkpoint(2).values())
    with start(kind, models, device=DEVICE) as host:
        host.switch(A, lora=1)
        uploads = [phase for phase in host.last_load.phases if phase.name.startswith("Upload")]
        assert len(uploads) == 3
        assert sum(phase.bytes for phase in uploads) == pytest.approx(nbytes, rel=0.001)
        host.switch(B, lora=1)  # The GPU's self-check runs here.
        host.switch(A, lora=1)
        gpu.reset_counts()
        host.select(B)
        getattr(host.sd_models, "forge_model_reload", lambda: None)()
        assert (gpu.uploaded, gpu.downloaded) == (pytest.approx(nbytes, rel=0.001), 0)
        gpu.reset_counts()
        assert host.draw() == expected
        assert gpu.uploaded == 0


CHANGES = {
    "architecture": lambda host: SD2,
    "prediction type": lambda host: V,
    "extension has changed": lambda host: host.model.first_stage_model.register_forward_hook(print) and B,
    "has changed the previous": lambda host: setattr(host.model.forge_objects.unet.model, "apply_model", print) or B,
    "setting doubles_weights": lambda host: host.set(doubles_weights=True) or B,
    "set of layers": lambda host: "scaled.safetensors",
}


@each_fork
@pytest.mark.parametrize("reason", CHANGES)
def test_what_construction_depends_on_gets_a_new_model(kind, models, reason):
    with start(kind, models) as host:
        host.switch(SD2)  # So that its prediction type is known.
        host.switch(A)
        patcher = weakref.ref(host.model.forge_objects_original.unet)
        assert host.builds_to(CHANGES[reason](host))
        assert reason in " ".join(host.last_load.notes)
        gc.collect()
        assert patcher() is None


def test_a_discarded_model_is_not_held_when_forge_unloads(models, monkeypatch):
    with start("forge", models) as host:
        host.switch(A)
        unet, held = weakref.ref(host.model.forge_objects_original.unet), []
        manager = host.module("backend.memory_management")
        manager.current_loaded_models.clear()
        monkeypatch.setattr(manager, "unload_all_models", lambda: held.append(unet() is not None))
        host.switch(SD2)
        assert held == [False]  # Forge would copy it to RAM.


def test_new_gpu_weights_apply_although_the_checkpoint_changes_too(models):
    with start("forge", models) as host:
        manager = host.module("backend.memory_management")
        for name, inference_memory, still_resident in [(B, 1024, 3), (B, 4096, 0), (B, 1024, 0)]:
            host.switch(A)
            manager.current_inference_memory = inference_memory
            host.select(name)
            host.sd_models.forge_model_reload()
            assert (len(manager.current_loaded_models), len(host.layers.built)) == (still_resident, 3)


def test_forge_can_still_evict_a_model_that_was_overwritten_after_a_lora(models):
    with start("forge", models) as host:
        host.switch(A, lora=1)
        host.select(B)
        host.sd_models.forge_model_reload()
        listed = [loaded.model for loaded in host.module("backend.memory_management").current_loaded_models]
        assert host.model.forge_objects_original.unet in listed  # Forge drops a patcher that only its list holds.


@pytest.mark.parametrize(
    ("kind", "manager"), [("neo", "backend.memory_management"), ("reforge", "ldm_patched.modules.model_management")]
)
def test_a_loras_patcher_that_outlives_the_switch_is_undone_by_the_host(kind, manager, models):
    (expected,) = stock_images(kind, models, [(B, None, {})])
    with start(kind, models) as host:
        host.switch(A, lora=1)
        clone = host.model.forge_objects.unet
        host.module(manager).current_loaded_models.append(SimpleNamespace(model=clone))
        host.select(B)
        getattr(host.sd_models, "forge_model_reload", lambda: None)()
        clone.model.diffusion_model.to_k.weight_function = [1]  # As its partial unload does.
        assert host.draw() == expected


def test_a_part_of_a_model_that_reforge_has_unloaded_is_noticed(models, gpu):
    (expected,) = stock_images("reforge", models, [(B, None, {})])
    with start("reforge", models, device=DEVICE) as host:
        host.switch(A)
        host.layers.move(host.model.forge_objects.clip.patcher.model.projection, host.devices.cpu)
        assert not host.builds_to(B)
        assert host.draw() == expected


def test_a_model_that_reforge_has_unloaded_to_ram_is_uploaded_after_the_switch(models, gpu):
    (expected,) = stock_images("reforge", models, [(B, None, {})])
    with start("reforge", models, device=DEVICE) as host:
        host.switch(A)
        host.layers.move(host.model.forge_objects.unet.model, host.devices.cpu)
        assert not host.builds_to(B)
        assert host.draw() == expected


@pytest.mark.parametrize("kind", ["neo", "reforge"])
def test_a_lora_that_is_applied_on_the_fly_ends_with_the_switch(kind, models):
    (expected,) = stock_images(kind, models, [(B, None, {})])
    with start(kind, models, prepare=lambda host: host.set(online_loras=True)) as host:
        assert host.switch(A, lora=1) != host.switch(A)
        host.draw(lora=1)
        assert not host.builds_to(B)
        assert host.draw() == expected


@needs_gpu_in_inference_mode
def test_the_cache_is_not_pinned_where_forge_needs_the_pinned_ram(models, gpu, monkeypatch):
    with start("forge", models, device=DEVICE) as host:
        monkeypatch.setattr("warmload.store.locking.LOCKS_ARE_SCARCE", True)
        for shared_swap in (False, True):
            host.module("backend.memory_management").PIN_SHARED_MEMORY = shared_swap
            for name in (A, B, A, B):
                host.switch(name)
            assert bool(gpu.registered) != shared_swap


@each_forge
def test_a_new_embedding_or_storage_dtype_gets_a_new_model(kind, models, tmp_path):
    with start(kind, models) as host:
        host.shared.cmd_opts.embeddings_dir = str(tmp_path)
        host.switch(A)
        (tmp_path / "style.pt").write_bytes(b"")
        assert host.builds_to(B)
        assert not host.builds_to(A)
        assert host.builds_to(B, forge_unet_storage_dtype=torch.bfloat16)


def test_neo_builds_anew_for_a_telling_name_and_gets_the_metadata(models):
    with start("neo", models) as host:
        host.switch(A)
        arguments = host.module("backend.args").dynamic_args
        assert arguments.metadata == {"format": "pt"}
        host.switch("kontext.safetensors")
        assert (arguments.kontext, arguments.metadata) == (True, None)


def test_a_vae_that_neo_wrote_into_the_model_ends_with_the_switch(models, modules):
    chosen = {"forge_additional_modules": modules}
    (expected,) = stock_images("neo", models, [(B, None, chosen)])
    with start("neo", models) as host:
        host.switch(A, **chosen)
        host.sd_vae._load_vae_dict(host.model, part(14, VAE))
        assert not host.builds_to(B)
        assert host.draw() == expected


def test_neo_hands_a_videos_shift_and_last_frame_to_its_refiner(models):
    def use_wan(host):
        host.layers.Engine = host.module("backend.diffusion_engine.wan").Wan

    outcomes = []
    for warmload in (False, True):
        with start("neo", models, warmload=warmload, prepare=use_wan) as host:
            host.switch(A)
            host.model.set_shift(8)
            host.model.end_image = "last frame"
            assert host.builds_to(B) != warmload
            assert not warmload or host.model.end_image == "last frame"
            outcomes.append((host.draw(), host.switch(A)))
    assert outcomes[0] == outcomes[1]


def test_neos_dropdown_stays_sorted(models):
    with start("neo", models) as host:
        host.sd_models.checkpoints_list[A] = host.sd_models.checkpoints_list.pop(A)
        assert host.adapter.host.choices() == sorted(host.sd_models.checkpoints_list)


@each_fork
def test_an_overwritten_model_forgets_what_was_done_to_it(kind, models):
    (expected,) = stock_images(kind, models, [(B, None, {})])
    with start(kind, models) as host:
        host.switch(A, lora=1)
        model = host.model
        model.left_by_an_extension, model.tiling_enabled = True, True
        model.forge_objects.unet.model.predictor.sigmas = torch.zeros(4)
        model.forge_objects_original.unet = model.forge_objects.unet
        views = []
        host.script_callbacks.model_loaded.append(
            lambda m: views.extend([m.forge_objects, m.forge_objects_original, m.forge_objects_after_applying_lora])
        )
        host.script_callbacks.model_loaded.append(lambda m: views.append(len({id(view.unet) for view in views})))
        assert host.switch(B) == expected
        assert (host.model, views[-1], model.tiling_enabled) == (model, 1, False)
        assert not hasattr(model, "left_by_an_extension")


@each_forge
def test_shared_modules_are_read_held_and_written_once(kind, models, modules, reads):
    chosen = {"forge_additional_modules": modules}
    steps = [(BARE, 1, chosen), (A, None, {}), (SD2, 1, {}), (BARE, None, {}), (B, 1, {"forge_additional_modules": []})]
    steps += [(BARE, None, chosen)]
    expected = stock_images(kind, models, steps)
    with start(kind, models) as host:
        images = [host.switch(name, lora, **options) for name, lora, options in steps[:2]]
        assert host.last_load.bytes_loaded == 500 * 768 * 2
        reads.clear()
        images += [host.switch(name, lora, **options) for name, lora, options in steps[2:]]
        assert images == expected
        assert set(reads) == {SD2, B}
        warm = [file.path.name for file, _ in host.adapter.service.store.contents()]
        assert sorted(warm) == sorted([A, B, BARE, SD2, "t5.safetensors", "vae.safetensors"])


@each_forge
def test_a_text_encoder_in_shards_is_listed_and_draws_like_one_file(kind, models, modules, tmp_path):
    index = write_shards(tmp_path / "models--google--t5" / "snapshots" / "abc", load_file(modules[0]), count=2)
    steps = [(BARE, 1, {"forge_additional_modules": modules}), (A, None, {})]
    expected = stock_images(kind, models, steps)
    with start(kind, models) as host:
        listed = host.module("modules_forge.main_entry").find_files_with_extensions(str(tmp_path), ["safetensors"])
        chosen = {"forge_additional_modules": [listed["t5 (shards).safetensors"], modules[1]]}
        assert [host.switch(BARE, 1, **chosen), host.switch(A)] == expected
        assert index in [file.path for file, _ in host.adapter.service.store.contents()]
        assert host.switch(BARE, 1, warmload_enabled=False) == expected[0]
    files = sorted(index.parent.iterdir())
    with start(kind, models, warmload=False) as host, pytest.raises(ValueError, match="unrecognised"):
        host.switch(BARE, **chosen)
    assert sorted(index.parent.iterdir()) == files  # Without us, the host has found nothing to rename.


def test_reforge_shares_a_separate_text_encoder_and_a_vae(models, modules, reads):
    steps = [(A, 1, {"sd_text_encoder": f"TE: {FULL}", "sd_vae": modules[1]}), (B, None, {}), (A, 1, {})]
    steps += [("no-encoder.safetensors", None, {})]
    expected = stock_images("reforge", models, steps)
    with start("reforge", models) as host:
        images = [host.switch(*steps[0][:2], **steps[0][2])]
        reads.clear()
        images += [host.switch(name, lora) for name, lora, _ in steps[1:]]
        assert images == expected
        assert set(reads) == {B, "no-encoder.safetensors"}
        assert len(host.layers.built) == 3
        assert host.sd_text_encoder.current_text_encoder.clip_model is host.model.forge_objects_original.clip


def test_reforge_probes_an_sd2_file_once_and_overwrites_the_model_that_would_go(models):
    with start("reforge", models) as host:
        host.set(sd_checkpoints_limit=2)
        first, _, second = host.switch(SD2), host.switch(OTHER_SD2), host.switch(A)
        assert not host.builds_to(SD2)
        assert host.draw() == first
        assert not host.builds_to(A)
        assert "kept this model loaded" in host.last_load.notes[0]
        assert (host.draw(), len(host.sd_models_config.probes)) == (second, 2)


# Reading on selection


@each_forge
def test_selecting_reads_the_file_and_touches_no_model(kind, models, reads):
    with start(kind, models) as host:
        host.switch(A)
        host.select(B)
        finish_prefetching(host)
        assert (B in reads, host.model.sd_checkpoint_info.name) == (True, A)
        reads.clear()
        host.draw()
        assert reads == []
        assert (host.last_load.source, host.last_load.speed) == ("disk", "")  # A copy's pace is not the disk's.
        assert "Reading began on selection" in host.last_load.notes[-1]


@each_forge
def test_selecting_a_warm_pickle_reads_nothing(kind, models, reads):
    with start(kind, models) as host:
        host.switch(PICKLE)
        host.switch(A)
        reads.clear()
        host.switch(PICKLE)
        assert (reads, host.last_load.source, host.readers.files_read) == ([], "ram", [PICKLE])


def choose_during_the_read(host, reads, name, *, once_a_load_waits):
    chosen = threading.Event()

    def before(being_read):
        if being_read == FULL and not chosen.is_set():
            wait_until(lambda: not once_a_load_waits or host.adapter.service.is_loading())
            host.select(name)
            chosen.set()
        threading.Event().wait(0.15 * (being_read == FULL))

    reads.before = before
    return chosen


@each_forge
@pytest.mark.usefixtures("no_guesses")
def test_a_newer_selection_cancels_the_read(kind, models, reads):
    with start(kind, models) as host:
        host.switch(A)
        chosen = choose_during_the_read(host, reads, B, once_a_load_waits=False)
        host.select(FULL)
        chosen.wait()
        finish_prefetching(host)
        assert {file.path.name for file, _ in host.adapter.service.store.contents()} == {A, B}


@each_forge
@pytest.mark.usefixtures("no_guesses")
def test_a_choice_made_while_a_load_waits_is_for_the_next_image(kind, models, reads):
    expected = stock_images(kind, models, [(FULL, None, {}), (B, None, {})])
    with start(kind, models) as host:
        host.switch(A)
        choose_during_the_read(host, reads, B, once_a_load_waits=True)
        host.select(FULL)
        wait_until(lambda: host.adapter.service.prefetcher.running)
        assert [host.draw(), host.draw()] == expected


# Bad input

BAD = {"cut.safetensors": "truncated", "lora.safetensors": "is a LoRA"}
BAD_AT_LOAD = {"garbage.ckpt": "damaged", "alien.safetensors": "not a model", "no-encoder.safetensors": "text encoder"}


@each_fork
@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_turned_down_when_it_is_chosen(kind, models, name):
    with start(kind, models) as host:
        before = host.switch(A, lora=1)
        assert not host.builds_to(name)
        assert BAD[name] in host.last_load.error
        assert (host.shared.opts.sd_model_checkpoint.split()[0], host.draw(lora=1)) == (A, before)


@each_forge
def test_a_bad_file_goes_back_to_a_choice_made_during_a_job(kind, models):
    with start(kind, models) as host:
        host.switch(A)
        host.shared.state.job = "txt2img"
        host.select(B)
        host.shared.state.job = ""
        host.select("cut.safetensors")
        assert host.shared.opts.sd_model_checkpoint == B


@each_fork
def test_a_foreign_file_leaves_a_model_that_cannot_be_overwritten_alone(kind, models):
    with start(kind, models) as host:
        host.switch(A)
        host.switch("scaled.safetensors")
        with suppress(CheckpointError):
            host.switch("alien.safetensors")
        assert "not a model" in host.last_load.error
        assert not host.builds_to("scaled.safetensors")


@each_forge
def test_a_bare_model_that_cannot_be_rehearsed_names_what_it_lacks(kind, models, tmp_path):
    vae = write(tmp_path / "ae.safetensors", {"decoder.conv_in.weight": noise(2)})
    with start(kind, models) as host:
        host.switch(A)
        host.adapter.loader.why_no_reuse = "it differs"
        with pytest.raises(CheckpointError, match="has no text encoder, and none"):
            host.switch(BARE, forge_additional_modules=[str(vae)])
        assert not host.builds_to(A, forge_additional_modules=[])


@each_fork
@pytest.mark.parametrize("name", BAD | BAD_AT_LOAD)
def test_a_job_that_asks_for_a_bad_file_fails_before_the_model_is_dropped(kind, models, name):
    files = sorted(os.listdir(models))
    with start(kind, models) as host:
        before = host.switch(A)
        host.shared.state.job = "txt2img"
        host.set(sd_model_checkpoint=name)
        if kind != "reforge":
            host.select()
        with pytest.raises(CheckpointError, match=(BAD | BAD_AT_LOAD)[name]):
            host.draw()
        assert not host.builds_to(A)
        assert host.draw() == before
    assert sorted(os.listdir(models)) == files


@each_forge
def test_a_bare_model_stays_selected_and_names_what_it_lacks(kind, models, modules):
    with start(kind, models) as host:
        host.switch(A)
        with pytest.raises(CheckpointError, match="no T5 text encoder and no VAE"):
            host.switch(BARE)
        with pytest.raises(CheckpointError, match=r"no T5 text encoder, .* Choose one"):
            host.switch(forge_additional_modules=modules[1:])
        assert not host.builds_to(forge_additional_modules=modules)


@each_fork
def test_an_error_in_mid_overwrite_never_leaves_a_mixture(kind, models, reads):
    def fail_later(name):
        if name == B and reads.count(B) > 1:
            reads.clear()
            raise OSError(5, "Input/output error")

    with start(kind, models) as host:
        before = host.switch(A)
        host.set(warmload_ram_budget="0")
        reads.before = fail_later
        host.set(sd_model_checkpoint=B)
        if kind != "reforge":
            host.select()
            finish_prefetching(host)
            reads.clear()  # A read that outlived the failure would bring the next one forward, to the header.
        with pytest.raises(CheckpointError, match="Input/output error"):
            host.draw()
        assert host.switch(A) == before
        assert len(host.layers.built) == 6


# Other versions and extensions


def without_seam(module_name, old, new, tmp_path):
    def prepare(host):
        module = host.module(module_name)
        (changed := tmp_path / "changed.py").write_text(Path(module.__file__).read_text().replace(old, new))
        module.__file__ = str(changed)

    return prepare


@pytest.mark.parametrize(
    ("kind", "module", "old", "new", "level"),
    [
        ("forge", "backend.patcher.lora", "def refresh", "def update", "built anew"),
        ("neo", "backend.patcher.base", "unpatch_weights=True", "everything=True", "built anew"),
        ("reforge", "modules.sd_models", "def force_memory_deallocation", "def tidy", "built anew"),
        ("forge", "backend.utils", "(ckpt,", "(folder, ckpt,", "loads by itself"),
        ("reforge", "modules.sd_models", ", forced_reload=False", "", "loads by itself"),
        ("neo", "modules_forge.main_entry", "def refresh_model", "def update_model", "starts at Generate"),
    ],
)
def test_a_changed_seam_lowers_the_level_and_the_panel_says_so(kind, models, tmp_path, module, old, new, level):
    expected = stock_images(kind, models, [(A, 1, {}), (B, None, {}), (A, None, {})])
    with start(kind, models, prepare=without_seam(module, old, new, tmp_path)) as host:
        assert [host.switch(A, 1), host.switch(B), host.switch(A)] == expected
        (notice,) = host.adapter.host.manager.notices()
        assert level in notice
        assert len(host.layers.built) == (3 if level == "starts at Generate" else 9)
        sources = [load.source for load in host.adapter.service.log.reports]
        assert sources == ([] if level == "loads by itself" else ["ram", "disk", "disk"])


@pytest.mark.parametrize("kind", ["neo", "reforge"])
def test_a_patcher_with_other_fields_is_never_overwritten(kind, models, monkeypatch):
    (expected,) = stock_images(kind, models, [(B, None, {})])
    with start(kind, models) as host:
        usual = host.comfy.Patcher.__init__
        monkeypatch.setattr(host.comfy.Patcher, "__init__", lambda *a: usual(*a) or delattr(a[1], "model_lowvram"))
        host.switch(A)
        assert host.switch(B) == expected
        assert "model_lowvram" in " ".join(host.last_load.notes)


@each_fork
def test_an_extension_that_wraps_the_reader_sees_every_load(kind, models):
    seen = []

    def wrap_reader(host):
        owner = host.sd_models if kind == "reforge" else host.module("backend.loader")
        name = "get_checkpoint_state_dict" if kind == "reforge" else "load_torch_file"
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: seen.append(args[0]) or original(*args, **kwargs))

    expected = stock_images(kind, models, [(A, None, {}), (B, None, {})])
    with start(kind, models, prepare=wrap_reader) as host:
        assert [host.switch(A), host.switch(B)] == expected
        assert len(seen) == 2


@each_fork
def test_the_off_switch_and_reload_ui(kind, models):
    with start(kind, models) as host:
        before = host.switch(A)
        host.switch(B)
        host.unload_scripts()
        host.run_scripts()
        assert not host.builds_to(A)
        assert host.last_load.source == "ram"
        host.set(warmload_enabled=False)
        assert host.builds_to(B)
        assert (host.last_load.checkpoint, host.adapter.service.store.held_bytes) == (A, 0)
        host.set(warmload_enabled=True)
        assert host.switch(A) == before
