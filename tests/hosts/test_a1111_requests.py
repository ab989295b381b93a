"""Switches that a request makes in the stand-in of A1111, and faults of the VAE and the hash."""

import hashlib
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.files import noise, write
from support.gpu import DEVICE
from support.host import checkpoint, start
from support.waiting import wait_until

from warmload import CheckpointError
from warmload.loader import hashing

A, B, FULL, SD2 = (f"{name}.safetensors" for name in ("a", "b", "full", "sd2"))


@pytest.fixture
def models(tmp_path):
    write(tmp_path / A, checkpoint(1) | {"alphas_cumprod": noise(50, dtype=torch.float16)})
    write(tmp_path / B, checkpoint(2))
    write(tmp_path / FULL, {"model_ema.all": noise(300_000)} | checkpoint(3, dtype=torch.float32))
    write(tmp_path / SD2, checkpoint(5, width=1024))
    return tmp_path


def override(name):
    return {"override_settings": {"sd_model_checkpoint": name}}


def short_hash(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:10]


def test_layers_that_a_script_adds_for_a_request_outlive_its_switch_and_no_other(models):
    def run(host):
        def add_motion():
            host.model.model.diffusion_model["motion"] = torch.nn.LayerNorm(4).half()

        host.scripts.ScriptRunner.scripts = [SimpleNamespace(filename="extensions/motion/scripts/motion.py")]
        return host.draw(before_process=add_motion, **override(FULL))

    with start(models, B, warmload=False) as host:
        expected = run(host)
    with start(models, B) as host:
        assert run(host) == expected
        host.draw()
        assert "motion" not in host.model.model.diffusion_model


@pytest.mark.parametrize("second", [B, FULL, SD2])
@pytest.mark.parametrize(
    "setup",
    [{}, {"options": {"fp8_storage": True}}, {"device": DEVICE, "no_half_vae": True, "options": {"fp8_storage": True}}],
)
def test_a_second_pass_inherits_what_it_does_in_stock(models, gpu, second, setup):
    def image(warmload):
        with start(models, A, warmload=warmload, **setup) as host:
            return host.draw(while_preparing=partial(host.second_pass, second))

    assert image(warmload=True) == image(warmload=False)


@pytest.mark.parametrize("way", ["second pass", "override"])
def test_a_failed_return_from_a_requests_own_model_keeps_the_selection(models, way):
    with start(models, A) as host:
        expected = host.draw()
        host.draw(**override(B) if way == "override" else {"while_preparing": partial(host.second_pass, B)})
        (models / A).rename(models / "away")
        with pytest.raises(CheckpointError, match="not found"):
            host.draw()
        (models / "away").rename(models / A)
        assert host.draw() == expected


@pytest.mark.parametrize("way", ["second pass", "override", "both"])
@pytest.mark.parametrize("adopts", [False, True])
def test_a_bad_choice_after_a_requests_own_model_returns_to_the_users_last(models, way, adopts):
    def refine_and_return():
        host.second_pass(FULL)
        host.sd_models.reload_model_weights()  # As between the images of a batch.

    (models / "cut.safetensors").write_bytes((models / B).read_bytes()[:-100])
    with start(models, A) as host:
        passes = {"second pass": partial(host.second_pass, B), "override": lambda: None, "both": refine_and_return}
        host.draw(while_preparing=passes[way], **{} if way == "second pass" else override(B))
        if adopts:
            host.select(B)
        with pytest.raises(CheckpointError, match="cut"):
            host.select("cut.safetensors")
        assert host.sd_models.select_checkpoint().name == (B if adopts else A)


@pytest.mark.parametrize("chosen", ["with no model running", "with Warmload off", "by a script"])
def test_a_failed_return_keeps_the_selection_however_it_was_made(models, chosen):
    def choose_and_refine():
        host.sd_models.reload_model_weights(info=host.sd_models.checkpoint_aliases[FULL])
        host.second_pass(B)

    with start(models, None if chosen == "with no model running" else A) as host:
        if chosen == "by a script":
            host.draw(while_preparing=choose_and_refine)
        else:
            if chosen == "with Warmload off":
                host.draw(**override(B))
                host.set(warmload_enabled=False)
                host.select(FULL)
            host.set(warmload_enabled=True, sd_model_checkpoint=FULL)
            host.draw(**override(B))
        (models / FULL).unlink()
        with pytest.raises(CheckpointError, match="not found"):
            host.draw()
        assert host.sd_models.select_checkpoint().name == FULL


def test_what_a_second_pass_has_read_is_warm_for_an_ordinary_switch(models):
    write(models / FULL, checkpoint(3) | {"alphas_cumprod": noise(50, dtype=torch.float32)})
    with start(models, B, options={"fp8_storage": True}) as host:
        host.draw(while_preparing=partial(host.second_pass, FULL))
        host.draw()
        host.select(FULL)
        assert host.last_load.source == "ram"


@pytest.mark.parametrize("recovers", [True, False])
def test_a_hash_that_failed_is_tried_once_more(models, monkeypatch, capsys, recovers):
    read_at, failures = hashing.read_at, []

    def failing(*arguments):
        if failures and recovers:
            return read_at(*arguments)
        failures.append(1)
        raise OSError("The network name is no longer available")

    with start(models, A) as host:
        host.draw()
        monkeypatch.setattr(hashing, "read_at", failing)
        host.select(FULL)
        wait_until(lambda: not host.adapter.hashes.is_pending(str(models / FULL)))
        assert [host.draw()[1] for _ in range(3)] == [short_hash(models / FULL) if recovers else None] * 3
        assert len(failures) == (1 if recovers else 2)
        assert ("could not be read for its hash" in capsys.readouterr().out) != recovers


@pytest.fixture
def vae(models):
    return write(models / "own.vae", {k[18:]: v for k, v in checkpoint(8).items() if k.startswith("first_stage")})


def test_a_vae_that_is_gone_is_named_and_the_model_stays(models, vae):
    with start(models, A, options={"sd_vae": str(vae)}) as host:
        before = host.draw()
        vae.unlink()
        with pytest.raises(CheckpointError, match=r"The VAE own\.vae is no longer there"):
            host.select(B)
        assert host.draw() == before


def test_a_vae_that_is_gone_is_named_for_a_model_that_the_host_kept_too(models, vae):
    with start(models, B, options={"sd_checkpoints_limit": 2}) as host:
        host.set(sd_vae=str(vae))
        host.select(A)
        before = host.draw()
        vae.unlink()
        with pytest.raises(CheckpointError, match=r"The VAE own\.vae is no longer there"):
            host.select(B)
        assert host.draw() == before


def test_after_a_damaged_vae_another_can_be_chosen(models, vae):
    with start(models, A, warmload=False) as host:
        expected = host.draw()
    with start(models, A, options={"sd_vae": str(vae)}) as host:
        vae.write_bytes(b"damaged")
        with pytest.raises(Exception, match=r"(?i)header"):
            host.select(B)
        assert host.model is None
        host.set(sd_vae=None)
        host.sd_vae.reload_vae_weights()
        assert host.draw() == expected
