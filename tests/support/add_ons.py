"""A stand-in web UI with folders of add-ons, whose jobs read them as the real ones do."""

import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
from fastapi.testclient import TestClient

from support import any_host
from support.files import noise, write
from support.waiting import wait_until
from warmload.manager.add_ons import reader

_BLOCK = "lora_unet_down_blocks_1_attentions_0_transformer_blocks_0_attn2_to_k"


def lora(seed, width=768):
    """Of about a megabyte, not in the order of its names."""
    shapes = {"lora_up.weight": (320, 500), "lora_down.weight": (500, width), "alpha": ()}
    return {f"{_BLOCK}.{name}": noise(*shape, seed=seed) for name, shape in shapes.items()}


def on_slow_drive(monkeypatch):
    """A test's files are in the page cache, whatever it does."""
    monkeypatch.setattr(reader, "bytes_in_page_cache", lambda path: 0)
    monkeypatch.setattr(reader, "_is_on_slow_drive", lambda file: True)


class Studio:
    def __init__(self, host, root):
        self.host, self.root = host, root
        self.manager = host.adapter.host.manager
        self.service = host.adapter.service
        self.client = TestClient(host.serve())

    def add(self, name, tensors):
        path = write(self.root / "Lora" / f"{name}.safetensors", tensors)
        self.list(path)
        return path

    def add_controlnet(self, name):
        path = write(self.root / "ControlNet" / f"{name}.safetensors", {"input_hint_block.0.weight": noise(500, 500)})
        sys.modules["scripts.global_state"].cn_models[name] = str(path)
        return path

    def list(self, path):
        entry, networks = SimpleNamespace(filename=str(path), hash=""), sys.modules["networks"]
        networks.available_networks[path.stem] = networks.available_network_aliases[path.stem] = entry

    def job(self, work=lambda: None, **fields):
        """Gives the request. `work` runs where a web UI reads its add-ons."""
        request, state = self.host.request(while_preparing=work, **fields), self.host.shared.state
        state.begin()
        try:
            self.host.processing.process_images(request)
        finally:
            state.end()
        return request

    def read(self, path, read=safetensors.torch.load_file, **fields):
        results = []
        self.job(lambda: results.append(read(str(path))), **fields)
        return results[0]

    @property
    def last_job(self):
        return self.client.get("/warmload/v1/jobs").json()[0]

    @property
    def warm(self):
        return {file.path.name for file, _ in self.service.store.contents()}

    def rest(self):
        wait_until(lambda: not self.service.prefetcher.jobs())


@contextmanager
def studio(kind, root: Path, **setup):
    """Starting it again on the same `root` is a restart, in A1111."""
    for name in "checkpoints", "Lora", "ControlNet", "ESRGAN", "data":
        (root / name).mkdir(exist_ok=True)
    for seed, name in enumerate("ab", 1):
        if not (path := root / "checkpoints" / f"{name}.safetensors").exists():
            path.write_bytes(any_host.content(kind, seed))
    setup |= {"data": root / "data"} if kind == "a1111" else {}
    start = any_host.a1111.start(root / "checkpoints", None, **setup) if kind == "a1111" else None
    with (
        start or any_host.forks.start(kind, root / "checkpoints", **setup) as host,
        pytest.MonkeyPatch.context() as patch,
    ):
        if kind != "a1111":
            patch.setitem(sys.modules, "networks", SimpleNamespace())
        vars(sys.modules["networks"]).update(available_networks={}, available_network_aliases={})
        vars(host.shared.cmd_opts).update(lora_dir=str(root / "Lora"), esrgan_models_path=str(root / "ESRGAN"))
        vars(host.shared.cmd_opts).update(controlnet_dir=str(root / "ControlNet"))
        patch.setitem(sys.modules, "scripts.global_state", SimpleNamespace(cn_models={}))
        made = Studio(host, root)
        any_host.switch(host, "a.safetensors")
        yield made
