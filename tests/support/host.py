"""Starting the stand-in host, with or without the extension, as a web UI would.

It is a small imitation of A1111 1.10: its seams, its order of steps and its traps. It proves nothing about A1111.
"""

import importlib
import runpy
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from fastapi import FastAPI

from support.files import noise
from support.standalone import join_our_threads
from warmload.hosts import running_spec

ROOT = Path(__file__).parents[2]
_FOLDER = str(Path(__file__).parent / "stand_in_host")
_PER_START = ("modules", "networks", "warmload.hosts.a1111", "warmload.hosts.webui")


def checkpoint(seed, *, width=768, dtype=torch.float16, without=()):
    shapes = {
        "model.diffusion_model.conv": (8, 8, 3, 3),
        "model.diffusion_model.attn2.to_k": (500, width),
        "model.diffusion_model.norm": (8,),
        "first_stage_model.decoder.conv_in": (160, 160, 3, 3),
        "cond_stage_model.text_model": (16, 16),
    }
    tensors = {}
    for layer, shape in shapes.items():
        tensors[f"{layer}.weight"] = noise(*shape, dtype=dtype, seed=seed)
        tensors[f"{layer}.bias"] = noise(shape[0], dtype=dtype, seed=seed + 100)
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(without)}


class Host:
    """The host's modules are its attributes."""

    def __getattr__(self, name):
        return importlib.import_module(f"modules.{name}")

    @property
    def adapter(self):
        return sys.modules["warmload.hosts.webui.adapter"].adapter_for(running_spec())

    @property
    def model(self):
        return self.sd_models.model_data.sd_model

    @property
    def last_load(self):
        return self.adapter.service.log.reports[0]

    def run_scripts(self):
        runpy.run_path(str(ROOT / "scripts" / "warmload_script.py"))
        for callback in self.script_callbacks.settings:
            callback()

    def unload_scripts(self):
        callbacks = self.script_callbacks
        for callback in callbacks.unloaded:
            callback()
        for registered in (callbacks.settings, callbacks.tabs, callbacks.app_started, callbacks.unloaded):
            registered.clear()

    def set(self, **options):
        self.shared.opts.data.update(options)
        for name in options.keys() & self.shared.opts.labels.keys():
            self.shared.opts.labels[name].onchange()

    def select(self, name):
        self.set(sd_model_checkpoint=name)
        self.sd_models.reload_model_weights()

    def draw(self, lora=None, **request):
        return self.processing.process_images(self.request(lora, **request))

    def request(self, lora=None, **fields):
        defaults = {"override_settings": {}, "override_settings_restore_afterwards": True}
        return self.processing.StableDiffusionProcessing(lora=lora, **defaults | fields)

    def second_pass(self, name):
        """What a refiner or hires pass does."""
        with self.sd_models.SkipWritingToConfig():
            self.sd_models.reload_model_weights(info=self.sd_models.checkpoint_aliases[name])

    def serve(self, app=None):
        """What follows the page's start. Returns the app with the routes."""
        app = app or FastAPI()
        for callback in self.script_callbacks.app_started:
            callback(None, app)
        return app

    @contextmanager
    def living_in(self, folder, data=None):
        with tempfile.TemporaryDirectory() as scratch:
            self.paths.data_path, self.sd_models.model_path = data or scratch, str(folder)
            self.paths.models_path = str(folder.parent / f"{folder.name}-models")
            for path in folder.glob("*.*"):
                self.sd_models.CheckpointInfo(path).register()
            try:
                yield
            finally:
                self.unload_scripts()
                join_our_threads()


@contextmanager
def start(folder, first, *, warmload=True, device=None, options=None, data=None, **flags):
    """One at a time, since the host's modules are global."""
    sys.path.insert(0, _FOLDER)
    try:
        host = Host()
        sys.modules["networks"] = host.network
        vars(host.shared.cmd_opts).update(flags)
        host.devices.device = device or host.devices.cpu
        host.devices.dtype_vae = torch.float32 if flags.keys() & {"no_half", "no_half_vae"} else torch.float16
        host.set(sd_model_checkpoint=first, warmload_ram_budget="1", **options or {})
        with host.living_in(folder, data):
            if warmload:
                host.run_scripts()
            if first is not None:
                host.sd_models.load_model()
            yield host
    finally:
        sys.path.remove(_FOLDER)
        for name in [name for name in sys.modules if name.startswith(_PER_START)]:
            del sys.modules[name]
