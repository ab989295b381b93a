"""In the stand-in of A1111, no job gets a VAE, text encoder or noise schedule from an earlier one."""

from functools import partial

import pytest
import torch
from support.api_client import Api
from support.files import noise, write
from support.host import checkpoint, start

from warmload import CheckpointError

A, B, C, NO_VAE, NO_ENCODER = (f"{name}.safetensors" for name in ("a", "b", "c", "no-vae", "no-encoder"))
HALF_VAE, HALF_ENCODER = "half-vae.safetensors", "half-encoder.safetensors"
CAUSES = {
    NO_VAE: "has no VAE, and none is chosen",
    HALF_VAE: "has only part of its VAE, and none is chosen",
    NO_ENCODER: "has no text encoder",
    HALF_ENCODER: "has only part of its text encoder",
}

any_limit = pytest.mark.parametrize("limit", [1, 2])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write(folder / A, checkpoint(1) | {"alphas_cumprod": noise(50, dtype=torch.float32)})
    write(folder / B, checkpoint(2))
    write(folder / C, checkpoint(3))
    write(folder / NO_VAE, checkpoint(4, without="first_stage_model."))
    write(folder / HALF_VAE, checkpoint(4, without="first_stage_model.decoder.conv_in.weight"))
    write(folder / NO_ENCODER, checkpoint(5, without="cond_stage_model."))
    write(folder / HALF_ENCODER, checkpoint(5, without="cond_stage_model.text_model.weight"))
    write(folder / "own.vae", {k[18:]: v for k, v in checkpoint(8).items() if k.startswith("first_stage")})
    return folder


@pytest.fixture
def vae(models):
    return str(models / "own.vae")


def fresh_image(models, name, request=lambda host: {}, **options):
    with start(models, name, warmload=False, options=options) as host:
        return host.draw(**request(host))


def second_pass(name, host):
    return {"while_preparing": partial(host.second_pass, name)}


@any_limit
def test_a_missing_part_is_named_and_the_previous_model_stays(models, limit):
    with start(models, A, options={"sd_checkpoints_limit": limit}) as host:
        before, model = host.draw(0.5), host.model
        for name, cause in CAUSES.items():
            with pytest.raises(CheckpointError, match=f"{name} {cause}"):
                host.select(name)
            assert host.draw(0.5) == before
        assert host.model is model
        assert [load.checkpoint for load in host.adapter.service.log.reports if not load.error] == [A]


@pytest.mark.parametrize("name", CAUSES)
def test_a_start_on_such_a_file_draws_nothing_until_the_part_is_chosen(models, vae, name):
    expected = fresh_image(models, NO_VAE, sd_vae=vae)[0]
    with start(models, None) as host:
        host.set(sd_model_checkpoint=name)
        for attempt in (host.sd_models.load_model, host.draw):
            with pytest.raises(CheckpointError, match=CAUSES[name]):
                attempt()
        host.set(sd_vae=vae, sd_model_checkpoint=name if "vae" in name else NO_VAE)
        assert host.draw()[0] == expected


def test_a_vae_beside_the_file_is_used(models, tmp_path):
    for name, copy in ((A, A), (NO_VAE, NO_VAE), ("own.vae", "no-vae.vae.safetensors")):
        (tmp_path / copy).write_bytes((models / name).read_bytes())
    expected = fresh_image(tmp_path, NO_VAE)
    with start(tmp_path, A) as host:
        host.select(NO_VAE)
        assert host.draw() == expected


@any_limit
@pytest.mark.parametrize("name", [NO_VAE, HALF_VAE])
def test_taking_the_vae_away_refuses_images_until_one_is_chosen(models, vae, name, limit):
    expected = fresh_image(models, name, sd_vae=vae)
    with start(models, A, options={"sd_vae": vae, "sd_checkpoints_limit": limit}) as host:
        api = Api(host, "a1111")
        api.set(sd_model_checkpoint=name)
        assert CAUSES[name] in api.draw(override_settings={"sd_vae": None})
        assert api.draw() == expected
        api.set(sd_vae=None)
        assert CAUSES[name] in api.draw()
        api.set(sd_model_checkpoint=A)
        assert CAUSES[name] in api.set(sd_model_checkpoint=name)
        assert api.set(sd_model_checkpoint=name, sd_vae=vae) is None
        assert api.draw() == expected


def test_a_request_may_name_its_vae_after_its_checkpoint(models, vae):
    expected = fresh_image(models, NO_VAE, sd_vae=vae)
    with start(models, A) as host:
        before = host.draw()
        assert host.draw(override_settings={"sd_model_checkpoint": NO_VAE, "sd_vae": vae}) == expected
        assert host.draw() == before


@pytest.mark.parametrize("name", CAUSES)
def test_a_second_pass_inherits_a_part_for_its_own_job_only(models, name):
    expected = fresh_image(models, A, partial(second_pass, name))
    with start(models, A) as host:
        before = host.draw()
        assert host.draw(**second_pass(name, host)) == expected
        with pytest.raises(CheckpointError, match=CAUSES[name]):
            host.select(name)
        assert host.draw() == before


def test_a_second_pass_inherits_a_part_without_its_lora(models):
    with start(models, A) as host:
        host.draw(0.5)
        host.draw(**second_pass(NO_ENCODER, host))
        inherited = host.model.cond_stage_model.wrapped.text_model.weight
        assert torch.equal(inherited, checkpoint(1)["cond_stage_model.text_model.weight"])


@any_limit
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("passes", [[B], [C, B], [B, C, B]])
def test_a_model_that_a_pass_leaves_loaded_draws_as_on_a_fresh_start(models, passes, fp8, limit):
    expected = {name: fresh_image(models, name, fp8_storage=fp8) for name in (B, C)}
    with start(models, A, options={"sd_checkpoints_limit": limit, "fp8_storage": fp8}) as host:
        host.draw(while_preparing=lambda: [host.second_pass(name) for name in passes])
        for name in (B, C):
            host.select(name)
            assert host.draw() == expected[name]


def test_the_way_back_from_a_refiner_leaves_nothing_to_the_next_job(models):
    with start(models, B) as host:
        before = host.draw()
        host.draw(while_preparing=lambda: [host.second_pass(name) for name in (A, B)])
        assert host.draw() == before


def test_a_pass_that_inherited_nothing_costs_the_next_job_no_load(models):
    with start(models, B) as host:
        host.draw(while_preparing=lambda: [host.second_pass(name) for name in (C, B)])
        last = host.last_load.started_at
        host.draw()
        assert host.last_load.started_at == last


def test_a_pass_inherits_nothing_from_a_model_that_an_earlier_job_left(models):
    expected = fresh_image(models, B, partial(second_pass, C), sd_checkpoints_limit=2)
    with start(models, A, options={"sd_checkpoints_limit": 2}) as host:
        host.select(B)
        with pytest.raises(CheckpointError, match=CAUSES[NO_VAE]):
            host.draw(**second_pass(NO_VAE, host))
        assert host.draw(**second_pass(C, host)) == expected


def encoder(prefix, layers):
    return {(f"{prefix}layers.{index}.weight",): (768, 768) for index in range(layers)}


@pytest.mark.parametrize(
    ("left_out", "lacks"),
    [
        ("conditioner.embedders.0.layers.11.", {}),
        ("conditioner.embedders.0.", {"text encoder": "only part of its text encoder"}),
        (("conditioner.", "text_encoders."), {"text encoder": "no text encoder"}),
        ("first_stage_model.encoder.", {"VAE": "only part of its VAE"}),
        ("text_encoders.", {}),  # A1111 fetches those of SD 3 by itself.
    ],
)
def test_each_network_of_a_part_is_judged_alone(models, left_out, lacks):
    layers = {"conditioner.embedders.0.": 12, "conditioner.embedders.1.": 320, "text_encoders.clip_l.": 12}
    layers |= {"first_stage_model.encoder.": 4, "first_stage_model.decoder.": 60}
    parameters = {names: shape for network in layers.items() for names, shape in encoder(*network).items()}
    with start(models, None):
        from warmload.hosts.a1111 import checks

        stored = {name for (name,) in parameters if not name.startswith(left_out)}
        assert checks.lacking_parts(parameters, stored) == lacks
