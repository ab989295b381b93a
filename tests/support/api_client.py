"""A stand-in web UI behind its API, which swallows errors and drops unknown names where the real ones do."""

import os
from types import SimpleNamespace

from fastapi import FastAPI
from fastapi.testclient import TestClient

CHECKPOINT, MODULES = "sd_model_checkpoint", "forge_additional_modules"


class Api:
    def __init__(self, host, kind):
        self.host, self.kind, self.options = host, kind, host.shared.opts
        if kind == "a1111":
            self.options.handlers[CHECKPOINT] = lambda: host.sd_models.reload_model_weights()
            self.options.handlers["sd_vae"] = lambda: host.sd_vae.reload_vae_weights()
        elif kind == "reforge":
            self.options.handlers[CHECKPOINT] = host.select
        app = FastAPI()
        app.add_api_route("/sdapi/v1/options", self._set_config, methods=["POST"])
        app.add_api_route("/sdapi/v1/txt2img", self._txt2img, methods=["POST"])
        self._client = TestClient(host.serve(app))

    def set(self, **options):
        """Gives the cause, if it is refused."""
        response = self._client.post("/sdapi/v1/options", json=options)
        return None if response.is_success else response.json()["detail"]

    def draw(self, **request):
        """Gives the image and its hash, a list of them for a grid, or the cause."""
        response = self._client.post("/sdapi/v1/txt2img", json=request)
        if not response.is_success:
            return response.json()["detail"]
        return response.json() if "grid" in request else tuple(response.json())

    def _set_config(self, req: dict):
        for name, value in req.items():
            if name == MODULES:
                listed = self.host.module("modules_forge.main_entry").module_list
                value = [listed[module] for module in map(os.path.basename, value) if module in listed]
            self.options.set(name, value)
        if self.kind in ("forge", "neo"):
            self.host.select()

    def _txt2img(self, txt2imgreq: dict):
        self.host.shared.state.begin()
        try:
            if "grid" not in txt2imgreq:
                return self._process(txt2imgreq.get("override_settings", {}))
            grid = SimpleNamespace(script=lambda: [self._cell(name) for name in txt2imgreq["grid"]])
            return self.host.scripts.ScriptRunner().run(grid)
        finally:
            self.host.shared.state.end()

    def _cell(self, name):
        if self.kind in ("forge", "neo"):
            data = self.host.sd_models.model_data
            info = self.host.sd_models.checkpoint_aliases[name]
            data.forge_loading_parameters = data.forge_loading_parameters | {"checkpoint_info": info}
        try:
            return self._process({CHECKPOINT: name})
        except Exception as error:
            return self.host.errors.display(error, "generating image for xyz plot")

    def _process(self, overrides):
        if self.kind == "a1111":
            return self.host.draw(override_settings=overrides)
        self.host.scripts.ScriptRunner().before_process(SimpleNamespace(override_settings=overrides))
        stored = {name: self.options.data[name] for name in overrides}
        apply = self.options.data.update if self.kind == "reforge" else self._set_config
        try:
            apply(overrides)
            return self.host.draw()
        finally:
            apply(stored)
