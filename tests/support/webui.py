"""A client for a running A1111."""

import base64
import hashlib
import io
import json
from typing import NamedTuple

import httpx
from PIL import Image


class Picture(NamedTuple):
    pixels: str
    infotext: str


class WebUi:
    def __init__(self, url):
        self.url = url.rstrip("/")
        self._client = httpx.Client(base_url=self.url, timeout=1800, trust_env=False)

    def get(self, path):
        response = self._client.get(path)
        response.raise_for_status()
        return response.json()

    def post(self, path, body=None):
        response = self._client.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    def set(self, **options):
        self.post("/sdapi/v1/options", options)

    def option(self, name):
        return self.get("/sdapi/v1/options")[name]

    def select(self, checkpoint):
        self.set(sd_model_checkpoint=checkpoint)

    def checkpoints(self):
        """Each one's entry, by its name without the hash."""
        return {model["title"].split(" [")[0]: model for model in self.get("/sdapi/v1/sd-models")}

    def loads(self):
        return self.get("/warmload/v1/loads")

    def draw(self, prompt="a lighthouse", **request):
        defaults = {"prompt": prompt, "seed": 1, "steps": 1, "width": 64, "height": 64, "sampler_name": "Euler"}
        answer = self.post("/sdapi/v1/txt2img", defaults | request)
        pixels = hashlib.sha256()
        for image in answer["images"]:
            pixels.update(Image.open(io.BytesIO(base64.b64decode(image))).tobytes())
        assert answer["images"]
        return Picture(pixels.hexdigest(), "\n".join(json.loads(answer["info"])["infotexts"]))
