"""A client for a running web UI."""

import base64
import hashlib
import io
import json
import time
from functools import cached_property
from typing import NamedTuple

import httpx
from PIL import Image

from support.waiting import wait_until

WAYS_TO_SWITCH = {
    "override_settings": lambda host, first, second: {"override_settings": {"sd_model_checkpoint": second}},
    "refiner": lambda host, first, second: {"steps": 4, "refiner_checkpoint": second, "refiner_switch_at": 0.5},
    "hires": lambda host, first, second: {
        "enable_hr": True,
        "hr_scale": 2,
        "hr_upscaler": "None",  # The only one that every host has.
        "denoising_strength": 0.6,
        "hr_checkpoint_name": second,
        "hr_additional_modules": ["Use same choices"],  # Forge fails without it.
    },
    "xyz": lambda host, first, second: host.grid([first, second]),
}


class Picture(NamedTuple):
    pixels: str
    infotext: str


class RefusedError(Exception):
    """The web UI answered with an error."""


class WebUi:
    def __init__(self, url):
        self.url = url.rstrip("/")
        headers = {"Connection": "close"}  # After an error the server drops it without saying so.
        self._client = httpx.Client(base_url=self.url, headers=headers, timeout=1800, trust_env=False)

    def get(self, path):
        response = self._client.get(path)
        response.raise_for_status()
        return response.json()

    def post(self, path, body=None):
        response = self._client.post(path, json=body)
        if not response.is_success:
            raise RefusedError(response.text)
        return response.json()

    def set(self, **options):
        self.post("/sdapi/v1/options", options)

    def option(self, name):
        return self.get("/sdapi/v1/options")[name]

    def select(self, checkpoint):
        self.set(sd_model_checkpoint=checkpoint)

    @cached_property
    def is_forge(self):
        """Or Neo. They load at Generate, and take a VAE as an additional module."""
        return "forge_additional_modules" in self.get("/sdapi/v1/options")

    def load(self, checkpoint):
        self.select(checkpoint)
        if self.is_forge:
            self.draw()

    def vaes(self):
        return [vae["model_name"] for vae in self.get("/sdapi/v1/sd-modules" if self.is_forge else "/sdapi/v1/sd-vae")]

    def use_vae(self, name):
        if self.is_forge:
            self.set(forge_additional_modules=[name] if name else [])
        else:
            self.set(sd_vae=name or "Automatic")

    def grid(self, checkpoints):
        """The request for an X/Y/Z plot, whose arguments differ from host to host."""
        scripts = self.get("/sdapi/v1/script-info")
        arguments = next(s["args"] for s in scripts if s["name"] == "x/y/z plot" and not s["is_img2img"])
        axes = [arguments[0]["choices"].index("Checkpoint name"), "", checkpoints, 0, "", [], 0, "", []]
        changed = {"Draw legend": False, "Include Sub Images": True}
        rest = [changed.get(argument["label"], argument["value"]) for argument in arguments[len(axes) :]]
        return {"script_name": "x/y/z plot", "script_args": axes + rest}

    def checkpoints(self):
        """Each one's entry, by its name without the hash."""
        return {model["title"].split(" [")[0]: model for model in self.get("/sdapi/v1/sd-models")}

    def rest(self):
        """A user's pause, in which Warmload reads ahead."""
        time.sleep(1)
        wait_until(lambda: not any(model["background"] for model in self.get("/warmload/v1/models")), 600)

    def loads(self):
        return self.get("/warmload/v1/loads")

    def draw(self, prompt="a lighthouse", **request):
        defaults = {"prompt": prompt, "seed": 1, "steps": 1, "width": 64, "height": 64, "sampler_name": "Euler"}
        answer = self.post(f"/sdapi/v1/{'img2img' if 'init_images' in request else 'txt2img'}", defaults | request)
        pixels = hashlib.sha256()
        for image in answer["images"]:  # Forge hides the infotext, with the time of day, in a saved grid's alpha.
            pixels.update(Image.open(io.BytesIO(base64.b64decode(image))).convert("RGB").tobytes())
        assert answer["images"]
        return Picture(pixels.hexdigest(), "\n".join(json.loads(answer["info"])["infotexts"]))
