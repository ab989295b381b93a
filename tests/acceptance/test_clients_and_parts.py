"""Needs only the host with Warmload."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from support.waiting import wait_until
from support.webui import WAYS_TO_SWITCH, RefusedError, WebUi


@pytest.fixture
def names(pytestconfig):
    return (pytestconfig.getoption("--checkpoints") or pytest.skip("needs --checkpoints A,B")).split(",")


def test_simultaneous_clients_each_get_their_own_models_image(host, names):
    def client(name):
        return WebUi(host.url).draw(override_settings={"sd_model_checkpoint": name})

    expected = {name: host.select(name) or host.draw() for name in names}
    assert len(set(expected.values())) == len(names)
    with ThreadPoolExecutor(len(asked := names * 3)) as pool:
        assert list(pool.map(client, asked)) == [expected[name] for name in asked]


@pytest.fixture
def no_vae(pytestconfig):
    return pytestconfig.getoption("--no-vae") or pytest.skip("needs --no-vae NAME")


@pytest.fixture
def before(host, names):
    host.use_vae(None)
    host.select(names[0])
    return host.draw()


def test_a_missing_vae_is_named(host, names, no_vae, before):
    with pytest.raises(RefusedError, match="no VAE"):
        host.load(no_vae)
    host.select(names[0])
    assert host.draw() == before


def test_a_checkpoint_without_a_vae_draws_only_with_a_chosen_one(host, names, no_vae, before):
    vae = (host.vaes() or pytest.skip("the host has no external VAE"))[0]
    if "sd_text_encoder" in host.get("/sdapi/v1/options"):
        pytest.skip("reForge builds no model without a VAE")
    both = {"sd_model_checkpoint": no_vae} | ({"forge_additional_modules": [vae]} if host.is_forge else {"sd_vae": vae})
    borrowed = host.draw(override_settings=both)
    assert host.draw() == before
    host.set(**both)
    assert host.draw().pixels == borrowed.pixels
    host.use_vae(None)
    with pytest.raises(RefusedError, match="no VAE"):
        host.draw()
    host.select(names[0])
    assert host.draw() == before


def test_what_a_hires_pass_inherits_ends_with_its_job(host, names, no_vae, before):
    with suppress(RefusedError):  # Only A1111 lends it the first pass's VAE.
        host.draw(**WAYS_TO_SWITCH["hires"](host, names[0], no_vae))
    with pytest.raises(RefusedError, match="no VAE"):
        host.load(no_vae)
    host.select(names[0])
    assert host.draw() == before


def test_selecting_a_bad_file_fails_each_time(host, names, before):
    bad_files = [name for name in host.checkpoints() if name.startswith("bad-")] or pytest.skip("no bad-* files")
    for name in bad_files * 2:
        with pytest.raises(RefusedError, match=re.escape(name)):
            host.select(name)
        assert host.option("sd_model_checkpoint").startswith(names[0])
    assert host.draw() == before


@pytest.mark.parametrize("way", WAYS_TO_SWITCH)
@pytest.mark.parametrize("kind", ["bad", "unlisted"])
def test_a_job_that_names_a_bad_or_unlisted_file_fails(host, names, before, way, kind):
    bad_files = [name for name in host.checkpoints() if name.startswith("bad-")] or pytest.skip("no bad-* files")
    name = bad_files[0] if kind == "bad" else bad_files[0][1:]  # The host would find the one in the other.
    with pytest.raises(RefusedError, match=rf"(?<!b){re.escape(name)}"):
        host.draw(**WAYS_TO_SWITCH[way](host, names[0], name))
    assert host.draw() == before


def test_a_file_that_has_left_the_list_is_refused_and_a_new_one_takes_no_short_name(host, names):
    first, second = (Path(host.checkpoints()[name]["filename"]) for name in names[:2])
    expected = host.select(second.stem) or host.draw()
    (folder := second.with_name("passing")).mkdir()
    try:
        (folder / second.name).hardlink_to(first)
        (new,) = wait_until(lambda: [name for name in host.checkpoints() if name.startswith(folder.name)])
        assert host.draw(override_settings={"sd_model_checkpoint": second.stem}) == expected
    finally:
        (folder / second.name).unlink(missing_ok=True)
        folder.rmdir()
    wait_until(lambda: new not in host.checkpoints())
    with pytest.raises(RefusedError, match=re.escape(second.name)):
        host.select(new)
    assert host.draw() == expected
