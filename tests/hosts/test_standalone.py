import sys

import httpx
import pytest
import torch
from support.files import differences, noise, weights, write
from support.standalone import serving, standalone

from warmload import CheckpointError


def test_switching_loads_the_file_and_a_bad_one_changes_nothing(tmp_path):
    first, second = (
        weights(1, count=2) | {"model.diffusion_model.w": noise(5)},
        weights(2, count=1) | {"other": noise(5)},
    )
    write(tmp_path / "a.safetensors", first | {"model_ema.w0": noise(5)})
    write(tmp_path / "b.safetensors", second)
    (tmp_path / "bad.safetensors").write_text("<html>")
    write(tmp_path / "lora.safetensors", {"lora_unet_a.lora_up.weight": noise(2)})
    with standalone(tmp_path, dtype=torch.float32) as host:
        for name, tensors, source in [("a", first, "disk"), ("b", second, "disk"), ("a", first, "ram")]:
            host.switch(f"{name}.safetensors")
            assert differences(host.tensors, tensors, torch.float32) == []
            assert host.service.log.reports[0].source == source
        for name, cause in [
            ("bad.safetensors", "web page"),
            ("lora.safetensors", "is a LoRA"),
            (str(tmp_path / "b.safetensors"), "not in the models folder"),
        ]:
            with pytest.raises(CheckpointError, match=cause):
                host.switch(name)
            assert (host.active, differences(host.tensors, first, torch.float32)) == ("a.safetensors", [])


def test_ui_serves_labelled_samples_and_removes_them(tmp_path):
    with serving(tmp_path) as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        assert client.get("/warmload/v1/loads").json() == []
        assert client.get("/").status_code == 200
        assert "generated samples" in client.get("/config").text
        assert client.get("/warmload/v1/models").json()[0]["name"] == "generated-sample-a.safetensors"
    assert sys.platform == "win32" or not list(tmp_path.glob("warmload-samples-*"))  # Windows only kills.
