"""A client of a web UI's API gets the image of the model that it named, or the cause."""

from contextlib import contextmanager, suppress

import pytest
from support import forks
from support import host as a1111
from support.any_host import KINDS, content, stock_image
from support.api_client import CHECKPOINT, MODULES, Api
from support.faults import injecting, read_error
from support.files import noise, write

from warmload import CheckpointError

A, B, CUT, LORA = (f"{name}.safetensors" for name in ("a", "b", "cut", "lora"))
CAUSES = {
    CUT: "is truncated",
    LORA: "is a LoRA",
    "gone.safetensors": "was not found",
    "typo": "not in the web UI's list",
}

every_host = pytest.mark.parametrize("kind", KINDS)
hosts_that_load_on_selection = pytest.mark.parametrize("kind", ["a1111", "reforge"])
hosts_with_modules = pytest.mark.parametrize("kind", ["forge", "neo"])


@pytest.fixture
def images(kind):
    return {A: stock_image(kind, 1), B: stock_image(kind, 2)}


@contextmanager
def serving(kind, folder, first):
    for name, data in {A: content(kind, 1), B: content(kind, 2), CUT: content(kind, 2)[:-99]}.items():
        (folder / name).write_bytes(data)
    write(folder / LORA, {"lora_unet_a.lora_up.weight": noise(2)})
    (gone := folder / "gone.safetensors").touch()
    with a1111.start(folder, None) if kind == "a1111" else forks.start(kind, folder) as host:
        gone.unlink()
        with suppress(CheckpointError):  # The host only prints it.
            host.select(first)
        api = Api(host, kind)
        host.adapter.host.manager.stop()  # It would take the missing file off the list.
        yield api


@pytest.fixture
def api(kind, tmp_path, images):
    with serving(kind, tmp_path, A) as api:
        yield api


def selected(api):
    return api.host.sd_models.select_checkpoint().name


@every_host
def test_a_refused_selection_fails_each_time_and_a_good_one_works_at_once(api, images):
    for name, cause in [*CAUSES.items()] * 2:
        answer = api.set(sd_model_checkpoint=name)
        assert name in answer
        assert cause in answer
        assert selected(api) == A
    assert api.draw() == images[A]
    assert api.set(sd_model_checkpoint=B) is None
    assert api.draw() == images[B]


@every_host
def test_selecting_the_bad_start_up_checkpoint_again_fails(kind, tmp_path, images):
    with serving(kind, tmp_path, CUT) as api:
        assert CAUSES[CUT] in api.set(sd_model_checkpoint=CUT)
        assert CAUSES[CUT] in api.draw()
        assert api.set(CLIP_stop_at_last_layers=1) is None
        assert api.set(sd_model_checkpoint=A) is None
        assert api.draw() == images[A]


@hosts_that_load_on_selection
def test_a_fault_in_mid_read_reaches_the_client(api, images, monkeypatch):
    with injecting(monkeypatch, "later read", read_error):
        assert "Input/output error" in api.set(sd_model_checkpoint=B)
    assert (selected(api), api.draw()) == (A, images[A])


@every_host
def test_a_job_that_names_a_refused_or_unlisted_file_fails(api, images):
    for name, cause in CAUSES.items():
        assert cause in api.draw(override_settings={CHECKPOINT: name})
        assert api.draw() == images[A]


@every_host
def test_a_refusal_after_a_borrowed_model_leaves_the_users_own_selected(api, images, tmp_path):
    assert api.draw(override_settings={CHECKPOINT: B}) == images[B]
    assert api.set(sd_model_checkpoint=CUT) is not None
    assert selected(api) == A
    (tmp_path / A).unlink()
    for _ in range(2):
        assert "was not found" in api.draw()


@every_host
def test_a_grid_fails_at_its_first_refused_cell(api, images):
    assert CAUSES[CUT] in api.draw(grid=[A, CUT, B])
    assert B not in [load.checkpoint for load in api.host.adapter.service.log.reports]
    assert api.draw() == images[A]
    assert api.draw(grid=[B, A]) == [list(images[B]), list(images[A])]


@every_host
def test_a_file_name_is_not_taken_for_the_end_of_another(api):
    find = api.host.sd_models.get_closet_checkpoint_match
    assert find("ora.safetensors") is None
    assert find("lor").name == find(LORA).name == LORA


@hosts_with_modules
def test_stale_options_that_are_posted_back_refuse_nothing(api, monkeypatch):
    monkeypatch.setattr(api.host, "select", lambda: None)  # The real host skips values that have not changed.
    stale = {"sd_model_checkpoint": "stale.safetensors", "forge_additional_modules": ["stale.safetensors"]}
    api.host.shared.opts.data.update(stale)
    api.set(**stale, warmload_ram_budget="2")
    assert api.host.shared.opts.warmload_ram_budget == "2"


@hosts_with_modules
def test_a_bad_or_unlisted_module_is_refused(api, images, tmp_path):
    whole = write(tmp_path / "whole.vae.safetensors", forks.part(3, "first_stage_model."))
    (cut := tmp_path / "cut.vae.safetensors").write_bytes(whole.read_bytes()[:-9])
    api.host.module("modules_forge.main_entry").module_list.update({path.name: str(path) for path in (whole, cut)})
    for name, cause in ((cut.name, "is truncated"), ("typo.safetensors", CAUSES["typo"])):
        assert cause in api.set(**{CHECKPOINT: B, MODULES: [name]})
        assert cause in api.draw(override_settings={MODULES: [name]})
        assert api.draw() == images[A]
    assert api.set(**{MODULES: [whole.name]}) is None
    assert api.draw()[0] != images[A][0]


@pytest.mark.parametrize("kind", ["a1111"])
def test_a_damaged_vae_is_refused_and_changes_no_image(api, images, tmp_path):
    (tmp_path / "damaged.vae").write_bytes(b"damaged")
    assert "header" in api.set(sd_vae=str(tmp_path / "damaged.vae")).lower()
    assert api.draw() == images[A]
