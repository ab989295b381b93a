"""sd-webui-controlnet draws initial values for a new model only if its file does not replace them all."""

import sys
from types import SimpleNamespace

import pytest
import torch
from support.add_ons import studio
from support.files import differences
from torch import nn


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
    def run(*arguments, **options):
        results = []
        ui.job(lambda: results.append(build(*arguments, **options)))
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


def test_so_is_a_model_that_is_filled_later(in_job):
    assert differences(in_job(state_dict=None)[0], build()[0]) == []
