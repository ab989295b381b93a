"""A1111's LoRAs and ControlNets draw initial values only if the file does not replace them all."""

import sys
from types import SimpleNamespace

import pytest
import torch
from support.add_ons import studio
from support.files import differences
from torch import nn

UNSEEDED = {  # Requests whose VAE may encode an image before torch is seeded again.
    "img2img, before its images are encoded": {"init_images": []},
    "a hires pass or a refiner": {"rng": SimpleNamespace(is_first=False)},
    "upscaling a finished image": {"rng": SimpleNamespace(is_first=True), "firstpass_image": "image"},
}


class PlugableControlModel(nn.Module):
    def __init__(self, config, state_dict=None):
        super().__init__()
        self.control_model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Linear(8, config["width"]))
        if state_dict is not None:
            self.control_model.load_state_dict(state_dict, strict=False)


def build(*arguments, **options):
    """The weights, and whether any random number was drawn."""
    torch.manual_seed(1)
    before = torch.get_rng_state()
    weights = PlugableControlModel({"width": 4}, *arguments, **options).control_model.state_dict()
    return weights, not torch.equal(before, torch.get_rng_state())


@pytest.fixture
def in_job(tmp_path, monkeypatch, no_guesses):
    def run(*arguments, request=None, **options):
        results = []
        ui.job(lambda: results.append(build(*arguments, **options)), **request or {})
        return results[0]

    monkeypatch.setitem(sys.modules, "scripts.cldm", SimpleNamespace(PlugableControlModel=PlugableControlModel))
    with studio("a1111", tmp_path) as ui:
        yield run


@pytest.fixture
def stored():
    return {key: tensor + 1 for key, tensor in build()[0].items()}


def test_a_whole_file_needs_none(in_job, stored):
    for weights, has_drawn in in_job(stored), in_job(state_dict=stored):
        assert (differences(weights, stored), has_drawn) == ([], False)
    assert build(stored)[1]


@pytest.mark.parametrize("lacking", ["0.weight", "1.weight", "2.bias"])
def test_what_a_file_lacks_is_as_without_us(in_job, stored, lacking):
    del stored[lacking]
    assert differences(in_job(stored)[0], build(stored)[0]) == []


@pytest.mark.parametrize("case", UNSEEDED)
def test_a_controlnet_draws_where_the_image_could_depend_on_it(in_job, stored, case):
    assert in_job(stored, request=UNSEEDED[case])[1]


def test_a_model_that_is_filled_later_is_as_without_us(in_job):
    assert differences(in_job(state_dict=None)[0], build()[0]) == []


class NetworkModuleLora:
    def create_module(self, weight, has_bias):
        module = nn.Linear(8, 4, has_bias) if weight.dim() == 2 else nn.Conv2d(8, 4, 1, bias=has_bias)
        with torch.no_grad():
            module.weight.copy_(weight)
        return module.half().requires_grad_(False)


def activate(p):
    """The layer's weights, and the next random number."""
    torch.manual_seed(1)
    layer = NetworkModuleLora().create_module(torch.arange(32.0).view(p.shape), p.has_bias)
    return layer.state_dict(), torch.rand(1).item()


@pytest.mark.parametrize("shape", [(4, 8), (4, 8, 1, 1)], ids=["linear", "convolution"])
@pytest.mark.parametrize("case", ["usual", "lacks a bias", "inference mode", *UNSEEDED])
@pytest.mark.usefixtures("no_guesses")
def test_a_loras_layer_is_as_without_us_and_usually_draws_nothing(tmp_path, monkeypatch, shape, case):
    fields = UNSEEDED.get(case, {"rng": SimpleNamespace(is_first=True), "init_images": []})
    request = SimpleNamespace(shape=shape, has_bias=case == "lacks a bias", **fields)
    expected, after_drawing = activate(request)
    results = []
    with studio("a1111", tmp_path) as ui, monkeypatch.context() as patch:
        patch.setitem(sys.modules, "network_lora", SimpleNamespace(NetworkModuleLora=NetworkModuleLora))
        patch.setitem(sys.modules, "modules.extra_networks", host := type("Module", (), {"activate": activate}))
        ui.job(torch.inference_mode(case == "inference mode")(lambda: results.append(host.activate(request))))
    ((weights, following),) = results
    assert (differences(weights, expected), following == after_drawing) == ([], case != "usual")
