"""Checkpoints with separate encoders and VAEs, in Forge or Neo with default settings. See docs/testing.md."""

import json
import re
from pathlib import Path

import pytest
from support.recording import Recording, Step
from support.webui import RefusedError, WebUi

# The key that a selection must have to be given to a test with this argument.
NEEDS = {
    "selection": "checkpoints",
    "with_odd": "odd",
    "with_refiner": "refiner",
    "with_wrong_modules": "wrong_modules",
    "with_parts_as_checkpoints": "as_checkpoint",
}


def selections(config):
    path = config.getoption("--families")
    return json.loads(Path(path).read_text()) if path else {}


def pytest_generate_tests(metafunc):
    for argument in NEEDS.keys() & metafunc.fixturenames:
        found = {name: entry for name, entry in selections(metafunc.config).items() if entry.get(NEEDS[argument])}
        metafunc.parametrize(argument, found.values(), ids=list(found))


@pytest.fixture
def stock(pytestconfig):
    url = pytestconfig.getoption("--stock")
    return Recording(url and WebUi(url), pytestconfig.getoption("--recorded"))


@pytest.fixture
def warm(pytestconfig):
    """Gives the host when called, so that a run without one records stock's images before it skips."""

    def with_default_settings():
        host = WebUi(pytestconfig.getoption("--warmload") or pytest.skip("needs a running web UI: --warmload URL"))
        host.set(warmload_enabled=True, warmload_ram_budget="Automatic")
        return host

    return with_default_settings


def step(selection, checkpoint, *, lora=False, options=None, **request):
    chosen = {"sd_model_checkpoint": checkpoint, "forge_additional_modules": selection["modules"]}
    prompt = f"a lighthouse <lora:{selection['lora']}:1>" if lora else "a lighthouse"
    return Step(
        selection.get("options", {}) | (options or {}) | chosen,
        {"prompt": prompt} | selection.get("request", {}) | request,
    )


def play(host, steps):
    """The picture of each step, and the loads that it caused, oldest first."""
    pictures, loads = [], []
    for each in steps:
        known = {load["started_at"] for load in host.loads()}
        pictures.append(each.run(host))
        host.rest()
        loads.append([load for load in reversed(host.loads()) if load["started_at"] not in known])
    return pictures, loads


def builds(load):
    return [phase["name"] for phase in load["phases"] if phase["kind"] == "build"]


def outcomes(loads):
    return [(load["checkpoint"], load["source"], builds(load), load["error"]) for load in loads]


def test_going_back_is_warm_and_builds_nothing(stock, warm, selection):
    a, b = selection["checkpoints"]
    steps = [step(selection, name, lora=lora) for lora in (True, False) for name in (a, b, a)]
    expected = stock.pictures(steps)
    assert len({expected[turn].pixels for turn in (0, 1, 3, 4)}) == 4, "Each file, and the LoRA, must change the image."
    pictures, loads = play(warm(), steps)
    assert pictures == expected
    assert loads[3] == []  # Only the LoRA was dropped.
    for turn, name in (2, a), (4, b), (5, a):
        assert outcomes(loads[turn]) == [(name, "ram", [], None)]


def test_one_tensor_of_another_type(stock, warm, with_odd):
    a, b = with_odd["checkpoints"]
    odd = with_odd["odd"]
    steps = [step(with_odd, name, lora=lora) for name, lora in [(a, False), (odd, False), (b, True), (odd, True)]]
    steps.append(steps[0])
    expected = stock.pictures(steps)
    assert len({picture.pixels for picture in expected}) == 4
    pictures, loads = play(warm(), steps)
    assert pictures == expected
    assert [load["source"] for load in loads[3] + loads[4]] == ["ram", "ram"]


def parts_that_stay(before, after):
    *encoders, vae = after["modules"]
    stays = {
        "text encoder": encoders == before["modules"][:-1] and not after.get("encoder_follows_checkpoint"),
        "VAE": vae == before["modules"][-1],
    }
    return [part for part in stays if stays[part]]


def test_a_tour_keeps_the_modules_that_stay_selected(stock, warm, pytestconfig):
    tour = list(selections(pytestconfig).values()) or pytest.skip("needs --families FILE")
    steps = [step(stop, stop["checkpoints"][turn % 2], lora=turn % 3 == 1) for turn, stop in enumerate(tour)]
    expected = stock.pictures(steps)
    pictures, loads = play(host := warm(), steps)
    assert pictures == expected
    modules = {module["model_name"]: module for module in host.get("/sdapi/v1/sd-modules")}
    sizes = {name: Path(entry["filename"]).stat().st_size for name, entry in (host.checkpoints() | modules).items()}
    waste = []
    for before, after, (load,) in zip(tour, tour[1:], loads[1:], strict=False):
        new_files = [load["checkpoint"], *set(after["modules"]) - set(before["modules"])]
        if load["bytes_read"] > sum(sizes[name] for name in new_files):
            waste.append((load["checkpoint"], f"Read {load['bytes_read']} bytes"))
        for part in parts_that_stay(before, after):
            waste += [(load["checkpoint"], name) for name in builds(load) if part in name]
    assert waste == []


@pytest.mark.parametrize("fast", [False, True], ids=["reloaded", "refiner_fast_sd"])
def test_a_refiner_twice_in_a_row(stock, warm, with_refiner, fast, pytestconfig):
    url = pytestconfig.getoption("--warmload") or pytestconfig.getoption("--stock") or pytest.skip("needs a web UI")
    settings = WebUi(url).get("/sdapi/v1/options")
    has_setting = "refiner_fast_sd" in settings
    if fast and not (has_setting and settings.get("show_refiner")):  # That script puts the first checkpoint back.
        pytest.skip("needs a Neo that was started with the setting show_refiner on")
    a, b = with_refiner["checkpoints"]
    options = {"refiner_fast_sd": fast, "refiner_use_steps": True} if has_setting else {}
    plain = step(with_refiner, a, options=options, steps=2, scheduler="Simple")  # Others end in a tiny step.
    refined = Step(plain.options, plain.request | {"refiner_checkpoint": b, "refiner_switch_at": 0.5})
    steps = [step(with_refiner, b), plain, refined, refined, plain]  # The infotext has a known hash of the refiner.
    expected = stock.pictures(steps)
    assert expected[2].pixels != expected[1].pixels, "The refiner must get a step."
    pictures, loads = play(warm(), steps)
    assert pictures == expected
    switches = outcomes([load for caused in loads[2:] for load in caused])
    assert switches == [(name, "ram", [], None) for name in (b, a, b, a)]


def assert_refused(host, good, bad, name):
    before = good.run(host)
    with pytest.raises(RefusedError, match=re.escape(name)):
        bad.run(host)
    assert play(host, [good]) == ([before], [[]])  # Without a load, so the running model was never touched.


def test_a_module_of_another_family_is_named_and_changes_nothing(warm, with_wrong_modules):
    good = with_wrong_modules
    for right, wrong in good["wrong_modules"].items():
        bad = good | {"modules": [wrong if name == right else name for name in good["modules"]]}
        assert_refused(warm(), step(good, good["checkpoints"][0]), step(bad, good["checkpoints"][0]), wrong)


def test_a_module_chosen_as_the_checkpoint_is_named_and_changes_nothing(warm, with_parts_as_checkpoints):
    good = with_parts_as_checkpoints
    for name in good["as_checkpoint"]:
        assert_refused(warm(), step(good, good["checkpoints"][0]), step(good, name), name)
