import re

import pytest
from support.webui import WAYS_TO_SWITCH, RefusedError


def same_picture(stock, warm, *args, **request):
    expected = stock.draw(*args, **request)
    assert warm.draw(*args, **request) == expected
    return expected.pixels


def picture_or_none(host, prompt):
    try:
        return host.draw(prompt)
    except RefusedError:
        return None


def select(stock, warm, name):
    stock.select(name)
    warm.select(name)


def test_images_and_hashes_forwards_and_back(stock, warm, checkpoints):
    pictures = {}
    select(stock, warm, checkpoints[1])  # Only a change of selection puts the hash into its name.
    for name in [*checkpoints, *reversed(checkpoints[:-1])]:
        select(stock, warm, name)
        pixels = same_picture(stock, warm)
        assert pictures.setdefault(name, pixels) == pixels
        assert warm.checkpoints()[name]["sha256"] == stock.checkpoints()[name]["sha256"]
        for option in ("sd_model_checkpoint", "sd_checkpoint_hash"):
            assert warm.option(option) == stock.option(option)
    assert len(set(pictures.values())) == len(checkpoints)


def test_loras_and_an_external_vae_across_switches(stock, warm, checkpoints, loras, vae):
    for turn, name in enumerate([*checkpoints, checkpoints[0]]):
        select(stock, warm, name)  # With the last turn's LoRA still merged, and every other time its VAE.
        same_picture(stock, warm)
        for host in (stock, warm):
            host.use_vae(None if turn % 2 else vae)
        plain = same_picture(stock, warm)
        with_lora = picture_or_none(stock, loras[turn % len(loras)])  # Forge fails on another architecture's LoRA.
        assert picture_or_none(warm, loras[turn % len(loras)]) == with_lora
    assert with_lora.pixels != plain


def test_the_same_lora_just_before_and_after_a_switch(stock, warm, checkpoints, loras):
    first, second = checkpoints[:2]
    pictures = []
    for name, prompt in [(first, loras[0]), (second, loras[0]), (second, "a lighthouse"), (first, "a lighthouse")]:
        select(stock, warm, name)
        pictures.append(same_picture(stock, warm, prompt))
    assert len(set(pictures)) == len(pictures)


def test_epsilon_and_v_prediction(stock, warm, predictions):
    epsilon, v = predictions
    pictures = []
    for name in (epsilon, v, epsilon):
        select(stock, warm, name)
        pictures.append(same_picture(stock, warm))
    assert pictures[0] == pictures[2] != pictures[1]


def test_tiling_ends_with_its_image(stock, warm, checkpoints):
    for name, tiling in zip(checkpoints[:2], (True, False), strict=True):
        select(stock, warm, name)
        same_picture(stock, warm, tiling=tiling)


def test_going_back_reads_nothing(warm, checkpoints):
    first, second = checkpoints[:2]
    for name in (second, first, second, first):
        warm.load(name)
        warm.rest()
    load = warm.loads()[0]
    assert (load["checkpoint"], load["source"], load["bytes_read"], load["error"]) == (first, "ram", 0, None)
    assert sum(phase["seconds"] for phase in load["phases"]) == pytest.approx(load["seconds"])
    assert not [phase["name"] for phase in load["phases"] if phase["name"].startswith("Build")]


@pytest.mark.parametrize("way", WAYS_TO_SWITCH)
def test_every_way_of_switching(stock, warm, checkpoints, loras, way):
    first, second = checkpoints[:2]
    select(stock, warm, first)
    before = same_picture(stock, warm)
    since = warm.loads()[0]["started_at"]
    same_picture(stock, warm, loras[0], **WAYS_TO_SWITCH[way](stock, first, second))
    assert second in [load["checkpoint"] for load in warm.loads() if load["started_at"] > since]
    assert same_picture(stock, warm) == before


def test_a_bad_file_is_named_and_changes_nothing(warm, checkpoints, bad_files):
    warm.select(checkpoints[0])
    before = warm.draw()
    for name in bad_files:
        for _ in range(2):
            with pytest.raises(RefusedError, match=re.escape(name)):
                warm.select(name)
        assert name in warm.loads()[0]["error"]
        assert warm.option("sd_model_checkpoint").startswith(checkpoints[0])
        assert warm.draw() == before


def test_a_request_for_a_bad_file_gets_no_other_models_image(warm, checkpoints, bad_files):
    warm.select(checkpoints[0])
    before = warm.draw()
    with pytest.raises(RefusedError, match=re.escape(bad_files[0])):
        warm.draw(override_settings={"sd_model_checkpoint": bad_files[0]})
    assert warm.draw() == before
    warm.post("/sdapi/v1/refresh-checkpoints")
    assert set(bad_files) <= warm.checkpoints().keys()  # None has been renamed.


def test_the_off_switch_works_at_once(stock, warm, checkpoints):
    first, second = checkpoints[:2]
    warm.load(first)
    times = [load["started_at"] for load in warm.loads()]
    warm.set(warmload_enabled=False)
    select(stock, warm, second)
    same_picture(stock, warm)
    assert [load["started_at"] for load in warm.loads()] == times
    warm.set(warmload_enabled=True)
    select(stock, warm, first)
    same_picture(stock, warm)
    assert warm.loads()[0]["source"] == "disk"  # Switching off gave the RAM back.
