"""The first image from a file that neither host has hashed. Both must run on this machine."""

import uuid
from pathlib import Path

import pytest


@pytest.fixture
def new_name(stock, warm, checkpoints):
    """The hosts know hashes by name, so a link is a new file to them."""
    file = Path(stock.checkpoints()[checkpoints[1]]["filename"])
    link = file.with_stem(f"new-{uuid.uuid4().hex[:8]}")
    try:
        link.hardlink_to(file.resolve())
    except OSError:
        pytest.skip("needs a hard link in the models folder")
    try:
        for host in (stock, warm):
            host.post("/sdapi/v1/refresh-checkpoints")
        yield next(name for name in stock.checkpoints() if name.endswith(link.name))
    finally:
        link.unlink()
        for host in (stock, warm):
            host.select(checkpoints[0])
            host.post("/sdapi/v1/refresh-checkpoints")


def params(host):
    return Path(host.get("/internal/sysinfo")["Data path"], "params.txt").read_text("utf-8")


def test_the_infotext_and_params_have_the_hash(stock, warm, new_name):
    request = {"override_settings": {"sd_model_checkpoint": new_name}}  # No pause between the load and the sampler.
    expected = stock.draw(**request)
    assert "Model hash" in expected.infotext
    assert warm.draw(**request) == expected
    assert params(warm) == params(stock)
