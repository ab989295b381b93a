"""The adapter in the stand-in host. tests/acceptance does the same in a real one."""

import gc
import hashlib
import shutil
import threading
import weakref

import pytest
import torch
from support.files import noise, replace_with_older, write
from support.gpu import DEVICE
from support.host import checkpoint, start
from support.scale import BUFFER_BYTES, SPAN_BYTES
from support.waiting import wait_until

from warmload import CheckpointError
from warmload.transfer import sources

A, B, FULL, ODD, SD2, PICKLE = (
    *(f"{name}.safetensors" for name in ("a", "b", "full", "odd", "sd2")),
    "old.ckpt",
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write(folder / A, checkpoint(1))
    write(folder / B, checkpoint(2) | {"alphas_cumprod": noise(50, dtype=torch.float32)})
    write(folder / FULL, {"model_ema.all": noise(300_000)} | checkpoint(3, dtype=torch.float32))
    odd = reversed(checkpoint(4, without="model.diffusion_model.conv.bias").items())
    write(folder / ODD, {name.replace(".text_model.", ".old_spelling."): tensor for name, tensor in odd}, misalign=1)
    write(folder / SD2, checkpoint(5, width=1024))
    torch.save(checkpoint(6), folder / PICKLE)
    write(folder / "lora.safetensors", {"lora_unet_a.lora_up.weight": noise(2)})
    write(folder / "vae.safetensors", {k[18:]: v for k, v in checkpoint(8).items() if k.startswith("first_stage")})
    write(folder / "misfit.safetensors", checkpoint(9) | {"model.diffusion_model.norm.bias": noise(9)})
    write(folder / "misfit-sd2.safetensors", checkpoint(9, width=1024) | {"model.diffusion_model.norm.bias": noise(9)})
    (folder / "cut.safetensors").write_bytes((folder / B).read_bytes()[:-1000])
    (folder / "garbage.ckpt").write_bytes(b"garbage")
    return folder


@pytest.fixture
def no_collector():
    """In a real host's large heap, a cycle holds its VRAM for minutes."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def fresh_stock_image(models, name, lora=None, **setup):
    with start(models, name, warmload=False, **setup) as host:
        return host.draw(lora)


SETUPS = {
    "half": {},
    "no-half": {"no_half": True},
    "no-half-vae": {"no_half_vae": True},
    "channels-last": {"opt_channelslast": True},
    "fp8": {"options": {"fp8_storage": True}},
    "padded prompts": {"options": {"pad_cond_uncond": True}},
    "gpu": {"device": DEVICE},
    "gpu, fp8": {"device": DEVICE, "options": {"fp8_storage": True}},
    "gpu, medvram": {"device": DEVICE, "medvram": True},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_each_image_equals_a_fresh_stock_start(models, gpu, setup):
    turns = [(A, 0.5), (B, None), (FULL, 0.5), (ODD, 0.25), (SD2, 0.5), (PICKLE, None), (FULL, 0.5), (A, 0.5)]
    expected = {turn: fresh_stock_image(models, *turn, **SETUPS[setup]) for turn in set(turns)}
    assert len({image for image, _ in expected.values()}) == len(expected)
    with start(models, B, **SETUPS[setup]) as host:
        for name, lora in turns:
            host.select(name)
            assert host.draw(lora) == expected[name, lora], name
        assert host.hashes.files_read == []
        assert host.sd_models.files_read == [PICKLE]


def test_an_external_vae_is_used_and_its_backup_stays_out_of_vram(models, gpu):
    setup = {"device": DEVICE, "options": {"sd_vae": str(models / "vae.safetensors")}}
    expected = fresh_stock_image(models, B, **setup)
    with start(models, A, **setup) as host:
        host.select(B)
        assert host.draw() == expected
        assert all(tensor.is_cpu for tensor in host.model.base_vae.values())


@pytest.mark.parametrize("setup", ["gpu", "gpu, fp8", "gpu, medvram"])
@pytest.mark.parametrize("name", [B, FULL, SD2])
def test_peak_vram_exceeds_stock_by_one_buffer_at_most(models, gpu, no_collector, name, setup):
    def peak(warmload):
        with start(models, A, warmload=warmload, **SETUPS[setup]) as host:
            held_by_an_extension = list(host.model.parameters())
            gpu.reset_counts()
            host.select(name)
            del held_by_an_extension
            assert (gpu.allocated_bytes() > 0) == ("medvram" not in setup)
            host.sd_models.send_model_to_trash(host.model)
            return gpu.peak_bytes

    assert peak(warmload=True) <= peak(warmload=False) + BUFFER_BYTES


def test_a_switch_is_in_place_and_copies_nothing_back(models, gpu):
    with start(models, A, device=DEVICE) as host:
        weight = host.model.model.diffusion_model.attn2.to_k.weight
        gpu.reset_counts()
        host.select(B)
        assert host.model.model.diffusion_model.attn2.to_k.weight is weight
        assert gpu.downloaded == 0
        assert gpu.uploaded < (models / B).stat().st_size


@pytest.mark.parametrize("name", [B, SD2, PICKLE])
def test_going_back_is_warm(models, name):
    with start(models, name) as host:
        host.select(A)
        host.select(name)
        load = host.last_load
        assert (load.checkpoint, load.source, load.bytes_read) == (name, "ram", 0)
        assert sum(phase.seconds for phase in load.phases) == pytest.approx(load.seconds)
        assert len(host.sd_models_config.probes) == (name == SD2)


def test_ema_weights_are_read_only_for_the_hash(models):
    with start(models, FULL) as host:
        assert host.last_load.bytes_read < (models / FULL).stat().st_size - 600_000
        host.draw()
        assert host.shared.opts.sd_checkpoint_hash == hashlib.sha256((models / FULL).read_bytes()).hexdigest()


def test_a_hash_that_ends_while_the_model_is_off_the_hosts_list_still_labels_it(models):
    with start(models, A) as host:
        host.script_callbacks.model_loaded.append(lambda model: host.adapter.hashes.wait_for(str(models / FULL)))
        host.select(FULL)
        assert host.draw()[1] == hashlib.sha256((models / FULL).read_bytes()).hexdigest()[:10]


def test_a_vae_that_was_widened_after_nans_is_not_handed_on(models):
    expected = fresh_stock_image(models, FULL)
    with start(models, A) as host:
        host.devices.dtype_vae = torch.float32
        host.model.first_stage_model.float()
        host.select(FULL)
        assert host.draw() == expected


def test_two_threads_that_both_want_the_first_model_load_it_once(models):
    with start(models, None) as host:
        host.set(sd_model_checkpoint=A)
        second = threading.Thread(target=host.sd_models.load_model)
        with host.adapter.transaction.lock:
            second.start()
            second.join(0.2)
            first = host.sd_models.load_model()
        second.join()
        assert host.model is first


def test_no_hashing_is_respected(models):
    with start(models, A, no_hashing=True) as host:
        assert host.draw()[1] is None
        assert host.cache.cache("hashes") == {}


def test_a_replaced_file_gets_new_weights_and_a_new_hash(models, tmp_path):
    shutil.copy(models / A, tmp_path)
    with start(tmp_path, A) as host:
        host.draw()
        replace_with_older(tmp_path / A, checkpoint(20))
        image = host.draw()
    assert image == fresh_stock_image(tmp_path, A)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cut.safetensors", "truncated"),
        ("lora.safetensors", "is a LoRA, not a checkpoint. Move it to models/Lora"),
        ("vae.safetensors", "is a VAE"),
        ("misfit.safetensors", "does not fit"),
        ("misfit-sd2.safetensors", "does not fit"),
        ("garbage.ckpt", "refused by the web UI's reader"),
    ],
)
def test_a_bad_file_is_refused_and_the_previous_model_stays(models, name, cause):
    with start(models, A) as host:
        before = host.draw(0.5)
        with pytest.raises(CheckpointError, match=cause):
            host.select(name)
        assert any(cause in (load.error or "") for load in host.adapter.service.log.reports)
        assert host.shared.opts.sd_model_checkpoint.startswith(A)
        assert host.draw(0.5) == before


@pytest.mark.parametrize("name", [B, SD2])
def test_a_read_error_in_mid_load_restores_the_previous_model(models, gpu, no_collector, monkeypatch, name):
    real = sources.read_at

    def read_at(file, path, offset, *args, **kwargs):
        if offset > SPAN_BYTES // 2:
            raise OSError("The network name is no longer available")
        real(file, path, offset, *args, **kwargs)

    with start(models, SD2, device=DEVICE) as host:
        larger_model = gpu.allocated_bytes()
        host.select(A)
        host.adapter.service.store.clear()
        host.select(ODD)
        before = host.draw(0.5)
        monkeypatch.setattr(sources, "read_at", read_at)
        gpu.reset_counts()
        with pytest.raises(CheckpointError, match="no longer available"):
            host.select(name)
        assert gpu.peak_bytes <= larger_model + BUFFER_BYTES
        assert host.draw(0.5) == before


def test_a_switch_leaves_freeing_the_lora_backups_to_another_thread(models):
    with start(models, A) as host:
        host.draw(0.5)
        freed_by = []
        backup = host.model.model.diffusion_model.attn2.to_k.network_weights_backup
        weakref.finalize(backup, lambda: freed_by.append(threading.current_thread()))
        del backup
        host.select(B)
        wait_until(lambda: freed_by)
        assert freed_by != [threading.current_thread()]


def test_a_model_that_an_extension_has_hooked_is_built_anew(models):
    with start(models, A) as host:
        (hooked := host.model).first_stage_model.register_forward_hook(lambda *args: None)
        host.select(B)
        assert host.model is not hooked


def test_other_callers_get_real_tensors_and_supplied_weights_are_not_cached(models):
    expected = fresh_stock_image(models, B)[0]
    with start(models, A) as host:
        state_dict = host.sd_models.get_checkpoint_state_dict(host.sd_models.checkpoint_aliases[B], None)
        host.sd_models.load_model(host.sd_models.checkpoint_aliases[FULL], state_dict)
        assert host.draw()[0] == expected
        assert [file.path.name for file, _ in host.adapter.service.store.contents()] == [A]


def test_an_extension_that_edits_weights_while_they_load_sees_real_ones(models):
    def run(warmload):
        with start(models, A, warmload=warmload) as host:
            read = host.sd_models.read_state_dict
            host.sd_models.read_state_dict = lambda path: {key: value * 2 for key, value in read(path).items()}
            host.select(B)
            return host.draw()

    assert run(warmload=True) == run(warmload=False) != fresh_stock_image(models, B)


def test_the_settings_apply_at_once(models):
    expected = fresh_stock_image(models, B)
    with start(models, A) as host:
        cache = host.adapter.service.store
        assert cache.held_bytes
        host.set(warmload_ram_budget="0.001")
        assert (cache.budget_bytes, cache.held_bytes) == (10**6, 0)
        host.set(warmload_ram_budget="lots")
        assert "'lots'" in host.adapter.host.manager.notices()[0]
        host.set(warmload_enabled=False)
        host.select(B)
        assert (host.sd_models.files_read, host.last_load.checkpoint) == ([B], A)
        assert host.draw() == expected


def test_reload_ui_doubles_no_patch_and_keeps_the_cache(models):
    with start(models, A, warmload=False) as host:
        stock = host.sd_models.reload_model_weights
        for name, source in [(B, "disk"), (A, "disk"), (B, "ram")]:
            host.run_scripts()
            assert host.sd_models.reload_model_weights.__wrapped__ is stock
            host.select(name)
            assert host.last_load.source == source
            host.unload_scripts()
            assert host.sd_models.reload_model_weights is stock
        assert len(host.adapter.service.log.reports) == 3


@pytest.mark.parametrize(("change", "reason"), [("fork", "no adapter for SD.Next"), ("seam", "sd_vae.store_base_vae")])
def test_an_unknown_host_keeps_its_loader_and_gets_one_line(models, tmp_path, capsys, change, reason):
    with start(models, A, warmload=False) as host:
        stock = host.sd_models.reload_model_weights
        if change == "fork":
            host.sd_models.load_diffuser = None
        else:
            (source := tmp_path / "sd_vae.py").write_text("def store_base_vae(model, device): ...")
            host.sd_vae.__file__ = str(source)
        host.run_scripts()
        assert host.sd_models.reload_model_weights is stock
    (line,) = capsys.readouterr().out.splitlines()
    assert reason in line


@pytest.mark.parametrize(("answer", "probes"), [(True, 0), (False, 0), ("damaged", 1)])
def test_a_remembered_probe_of_format_1_is_used(models, answer, probes):
    status = (models / SD2).stat()
    with start(models, A) as host:
        entry = {"file": [status.st_size, status.st_mtime_ns], "predicts_v": answer}
        host.cache.cache("warmload-v-prediction-1")[str(models / SD2)] = entry
        host.select(SD2)
        assert len(host.sd_models_config.probes) == probes
