"""reForge's setting that takes the text encoder from another checkpoint. See docs/testing.md."""

from pathlib import PurePath

import pytest
from support.recording import Recording, Step
from support.webui import WebUi

SETTING = "sd_text_encoder"


def test_another_checkpoints_encoder_and_then_another_architecture(pytestconfig):
    stock, warm = (url and WebUi(url) for url in map(pytestconfig.getoption, ("--stock", "--warmload")))
    if SETTING not in (warm or stock or pytest.skip("needs a web UI")).get("/sdapi/v1/options"):
        pytest.skip(f"only reForge has {SETTING}")
    a, b, *others = (pytestconfig.getoption("--checkpoints") or pytest.skip("needs --checkpoints A,B")).split(",")
    borrowed = f"TE: {PurePath(a).with_suffix('').as_posix()}"
    visits = [(a, "Automatic"), (b, "Automatic"), (b, borrowed), (a, borrowed), (b, borrowed), (b, "Automatic")]
    visits += [(name, "Automatic") for name in (*others, a)]
    steps = [Step({SETTING: encoder, "sd_model_checkpoint": name}, {}) for name, encoder in visits]
    expected = Recording(stock, pytestconfig.getoption("--recorded")).pictures(steps)
    # Not the third image, for which reForge still has the encoded prompt of the second.
    assert expected[4].pixels != expected[1].pixels, "The encoder must change the image."
    host = warm or pytest.skip("needs a running web UI: --warmload URL")
    assert [each.run(host) for each in steps] == expected
