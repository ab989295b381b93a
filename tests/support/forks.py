"""Starting a stand-in for Forge, Neo or reForge. Each imitates its host's seams and traps, and proves nothing of it."""

import importlib
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import safetensors.torch
import torch

from support.files import noise
from support.host import Host

_HERE = Path(__file__).parent
_LAYERS = {"forge": ["forge"], "neo": ["neo", "forge"], "reforge": ["reforge"]}  # The first that has a module wins.
_PER_START = ("modules", "backend", "ldm_patched", "warmload.hosts.")
_SHARED = ("warmload.hosts.patches", "warmload.hosts.standalone")
_OPTIONS = {
    "forge_additional_modules": [],
    "forge_unet_storage_dtype": None,
    "sd_text_encoder": "Automatic",
    "doubles_weights": False,
    "doubles_in_layers": False,
    "casts_at_first_use": False,
    "doubles_in_engine": False,
    "online_loras": False,
    "key_of_encoders_lora": "q.weight",
    "warmload_ram_budget": "1",
}


def checkpoint(seed, *, width=768, dtype=torch.float16, without=()):
    shapes = {
        "model.diffusion_model.to_k.weight": (500, width),
        "first_stage_model.conv_in.weight": (64, 64, 3, 3),
        "cond_stage_model.in_proj": (3 * 100, 1001),  # Its thirds begin inside reads.
        "cond_stage_model.projection": (16, 24),
        "cond_stage_model.token_embedding.weight": (50, 16),
    }
    return {key: noise(*shape, dtype=dtype, seed=seed) for key, shape in shapes.items() if not key.startswith(without)}


def part(seed, prefix):
    return {key.removeprefix(prefix): tensor for key, tensor in checkpoint(seed).items() if key.startswith(prefix)}


class Fork(Host):
    def __init__(self, kind):
        self.kind = kind

    def module(self, name):
        return importlib.import_module(name)

    def select(self, name=None, **options):
        self.set(sd_model_checkpoint=name or self.shared.opts.sd_model_checkpoint, **options)
        if self.kind == "reforge":
            forced = bool(options)  # As the host's own handlers do, or near enough.
            self.module("modules_forge.main_thread").run_and_wait_result(self.sd_models.load_model, None, None, forced)
            return
        entry = self.module("modules_forge.main_entry")
        if self.kind == "neo":  # As its options API does.
            entry.refresh_model_loading_parameters(refresh=False)
        entry.refresh_model_loading_parameters()

    def request(self, lora=None, **fields):
        return self.processing.StableDiffusionProcessing(lora=lora, **fields)

    def switch(self, name=None, lora=None, **options):
        self.select(name, **options)
        return self.draw(lora)

    def builds_to(self, name=None, **options):
        """Whether the host puts a new model together, perhaps of earlier parts."""
        before = len(self.layers.engines)
        self.switch(name, **options)
        return len(self.layers.engines) > before

    def parts_built_for(self, name=None, **options):
        self.layers.built.clear()
        self.switch(name, **options)
        return list(self.layers.built)


@contextmanager
def start(kind, folder, *, warmload=True, device=None, prepare=lambda host: None):
    folders = [*(_HERE / "stand_in_forks" / layer for layer in [*_LAYERS[kind], "common"]), _HERE / "stand_in_host"]
    host = Fork(kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*map(str, folders), *sys.path])
        try:
            for owner, name in ((torch, "load"), (safetensors.torch, "load_file")):
                patch.setattr(owner, name, getattr(owner, name))  # So that it is put back.
                host.module("modules_forge.patch_basic").build_loaded(owner, name)
            host.devices.device = device or host.devices.cpu
            host.shared.cmd_opts.embeddings_dir = str(folder / "embeddings")
            host.set(**_OPTIONS)
            with host.living_in(folder):
                if kind == "reforge":
                    host.module("modules.sd_text_encoder")
                prepare(host)
                if warmload:
                    host.run_scripts()
                yield host
        finally:
            for name in [name for name in sys.modules if name.startswith(_PER_START) and not name.startswith(_SHARED)]:
                del sys.modules[name]
