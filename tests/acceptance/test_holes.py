"""Needs only the host with Warmload, and a checkpoint with a stretch of zeros in its middle."""

import pytest
from support.webui import RefusedError


def test_a_checkpoint_with_a_hole_never_draws(host, pytestconfig):
    name = pytestconfig.getoption("--holed") or pytest.skip("needs --holed NAME")
    good = pytestconfig.getoption("--checkpoints").split(",")[0]
    host.select(good)
    before = host.draw()
    for _ in range(2):
        with pytest.raises(RefusedError, match="of zeros after its first"):
            host.load(name)
        host.select(good)
        assert host.draw() == before
    assert next(load for load in host.loads() if load["checkpoint"] == name)["bytes_read"] == 0
    (row,) = [row for row in host.get("/warmload/v1/models") if row["name"] == name]
    assert ("unfinished download" in row["problem"], row["ram_bytes"]) == (True, 0)
