"""A file that the web UI fails to read keeps its name. The web UI must run on this machine."""

import base64
import io
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image
from support.webui import RefusedError

PREFIX = "truncated-"


def truncated(host, route, field):
    found = {entry["name"]: Path(entry[field]) for entry in host.get(route) if entry["name"].startswith(PREFIX)}
    return found or pytest.skip(f"{route} lists no {PREFIX}* file")


def assert_left_alone(path, request):
    before = sorted(path.parent.iterdir()), path.read_bytes()
    with suppress(RefusedError):  # Some web UIs print the error and go on.
        request()
    assert (sorted(path.parent.iterdir()), path.read_bytes()) == before


def test_a_truncated_lora_is_left_alone(host):
    expected = host.draw().pixels
    for name, path in truncated(host, "/sdapi/v1/loras", "path").items():
        assert_left_alone(path, lambda name=name: host.draw(f"a lighthouse <lora:{name}:1>"))
    assert host.draw().pixels == expected


def test_a_truncated_upscaler_is_left_alone(host):
    Image.new("RGB", (64, 64)).save(png := io.BytesIO(), "PNG")
    for name, path in truncated(host, "/sdapi/v1/upscalers", "model_path").items():
        body = {"image": base64.b64encode(png.getvalue()).decode(), "upscaler_1": name}
        assert_left_alone(path, lambda body=body: host.post("/sdapi/v1/extra-single-image", body))
