"""A switch gives a checkpoint's usual image, whatever the previous request did to the model."""

from contextlib import suppress

import pytest
from support.webui import RefusedError

WIDENING_LORA = "widening-lora"


@pytest.fixture
def pair(host, pytestconfig):
    """Two checkpoints of SD 1.5."""
    host.use_vae(None)
    return (pytestconfig.getoption("--checkpoints") or pytest.skip("needs --checkpoints A,B")).split(",")[:2]


def lora_names(host):
    return [lora["name"] for lora in host.get("/sdapi/v1/loras")]


def switch_back_after(host, pair, lora):
    """Returns the notes of the load that went back."""
    host.select(pair[1])
    expected = host.draw().pixels
    host.select(pair[0])
    with suppress(RefusedError):  # A widened convolution takes no ordinary latent.
        host.draw(f"a lighthouse <lora:{lora}:1>")
    host.select(pair[1])
    assert host.draw().pixels == expected
    return " ".join(host.loads()[0]["notes"])


def test_a_weight_that_a_patch_has_widened_ends_with_the_switch(host, pair):
    if WIDENING_LORA not in lora_names(host):
        pytest.skip(f"the host has no {WIDENING_LORA}")
    switch_back_after(host, pair, WIDENING_LORA)


def test_an_ordinary_lora_costs_no_new_model(host, pair):
    lora = (lora_names(host) or pytest.skip("the host has no LoRA"))[0]
    assert "built anew" not in switch_back_after(host, pair, lora)
