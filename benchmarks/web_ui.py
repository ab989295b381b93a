"""A client for a web UI on this machine, which times its requests."""

import base64
import hashlib
import io
import json
import sys
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
from PIL import Image

IMAGE = {"prompt": "a lighthouse", "seed": 1, "steps": 1, "width": 64, "height": 64, "sampler_name": "Euler"}
_WAIT_SECONDS = 1800
_QUIET_PERCENT = 10


class HostError(SystemExit):
    """Ends a script with its text, unless the script has more to measure."""


@dataclass(frozen=True)
class Selection:
    checkpoint: str
    modules: list[str] = field(default_factory=list)
    request: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


class Drawn(NamedTuple):
    seconds: float
    pixels: str


def read_selections(file: Path, key: str) -> list[Selection]:
    """One for each checkpoint of an entry. docs/testing.md describes the file."""
    table = json.loads(file.read_text())
    if key not in table:
        sys.exit(f"{file} has no {key}. It has {', '.join(table)}.")
    entry = table[key]
    rest = entry.get("modules", []), entry.get("request", {}), entry.get("options", {})
    return [Selection(name, *rest) for name in entry["checkpoints"]]


class WebUi:
    def __init__(self, url: str) -> None:
        headers = {"Connection": "close"}  # The server drops an idle one, perhaps just as a pause ends.
        self._client = httpx.Client(base_url=url, headers=headers, timeout=_WAIT_SECONDS, trust_env=False)

    def get(self, path: str) -> Any:
        return self._send("GET", path).json()

    def post(self, path: str, request: object = None) -> tuple[float, Any]:
        began = time.perf_counter()
        response = self._send("POST", path, request)
        return time.perf_counter() - began, response.json()

    def answers(self, path: str) -> bool:
        try:
            return self._client.get(path).is_success
        except httpx.TransportError:
            return False

    def set(self, **options: object) -> float:
        return self.post("/sdapi/v1/options", options)[0]

    def select(self, selection: Selection) -> float:
        modules = {"forge_additional_modules": selection.modules} if self._takes_modules else {}
        return self.set(**selection.options, sd_model_checkpoint=selection.checkpoint, **modules)

    def wait_for_first_model(self) -> float:
        """A1111 and reForge answer while they still load it, and selecting then would start a second load beside it."""
        return 0.0 if self._takes_modules else self.post("/sdapi/v1/reload-checkpoint")[0]

    def check_selected(self, selection: Selection) -> None:
        """The host answers "success" whatever happened."""
        if not self.get("/sdapi/v1/options")["sd_model_checkpoint"].startswith(selection.checkpoint):
            raise HostError(f"{selection.checkpoint} did not load.")

    def draw(self, selection: Selection, **request: object) -> Drawn:
        seconds, answer = self.post("/sdapi/v1/txt2img", IMAGE | selection.request | request)
        if not answer["images"]:
            raise HostError(f"{selection.checkpoint} gave no image.")
        pixels = hashlib.sha256()
        for image in answer["images"]:  # Forge hides the time of day in a grid's alpha.
            pixels.update(Image.open(io.BytesIO(base64.b64decode(image))).convert("RGB").tobytes())
        return Drawn(seconds, pixels.hexdigest())

    def select_and_draw(self, selection: Selection, **request: object) -> Drawn:
        selecting, drawn = self.select(selection), self.draw(selection, **request)
        self.check_selected(selection)
        return Drawn(selecting + drawn.seconds, drawn.pixels)

    def grid_request(self, selections: list[Selection]) -> dict[str, object]:
        """An X/Y/Z plot's arguments differ from host to host."""
        scripts = self.get("/sdapi/v1/script-info")
        arguments = next(s["args"] for s in scripts if s["name"] == "x/y/z plot" and not s["is_img2img"])
        names = [selection.checkpoint for selection in selections]
        axes = [arguments[0]["choices"].index("Checkpoint name"), "", names, 0, "", [], 0, "", []]
        changed = {"Draw legend": False, "Include Sub Images": True}
        rest = [changed.get(argument["label"], argument["value"]) for argument in arguments[len(axes) :]]
        return {"script_name": "x/y/z plot", "script_args": axes + rest}

    def entry(self, selection: Selection) -> Any:
        for model in self.get("/sdapi/v1/sd-models"):
            if model["title"].startswith(selection.checkpoint):
                return model
        raise HostError(f"{self._client.base_url} does not list {selection.checkpoint}.")

    def files(self, selection: Selection) -> list[Path]:
        listed = self.get("/sdapi/v1/sd-modules") if selection.modules else []
        paths = {module["model_name"]: module["filename"] for module in listed}
        return [Path(self.entry(selection)["filename"]), *(Path(paths[name]) for name in selection.modules)]

    def wait_for_hash(self, selection: Selection) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while self.entry(selection)["sha256"] is None:
            if time.monotonic() > deadline:
                raise HostError(f"{selection.checkpoint} got no hash. Start the host without --no-hashing.")
            time.sleep(0.2)

    @cached_property
    def process(self) -> psutil.Process:
        port = self._client.base_url.port
        listeners = (c for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr and c.laddr.port == port)
        return psutil.Process(next(listeners).pid)

    def has_warmload(self) -> bool:
        return self.answers("/warmload/v1/loads")

    def loads_since(self, moment: float) -> list[Any]:
        """Oldest first."""
        loads = [load for load in reversed(self.get("/warmload/v1/loads")) if load["started_at"] >= moment]
        for load in loads:
            if load["error"]:
                raise HostError(load["error"])
        return loads

    def load_since(self, moment: float) -> Any:
        if not (loads := self.loads_since(moment)):
            raise HostError("Warmload did not list the switch.")
        return loads[-1]

    def models(self) -> dict[str, Any]:
        return {model["name"]: model for model in self.get("/warmload/v1/models")}

    def act(self, action: str, selection: Selection) -> None:
        self.post(f"/warmload/v1/{action}", {"checkpoint": selection.checkpoint})

    def wait_until_quiet(self) -> None:
        """The list does not show all of Warmload's background work, so the processor is watched too."""
        deadline, models = time.monotonic() + _WAIT_SECONDS, self.models if self.has_warmload() else dict
        while self.process.cpu_percent(0.5) > _QUIET_PERCENT or any(m["background"] for m in models().values()):
            if time.monotonic() > deadline:
                raise HostError("The web UI does not come to rest.")

    @cached_property
    def _takes_modules(self) -> bool:
        return "forge_additional_modules" in self.get("/sdapi/v1/options")

    def _send(self, method: str, path: str, request: object = None) -> httpx.Response:
        try:
            response = self._client.request(method, path, json=request)
        except httpx.TransportError as error:
            raise HostError(f"{error.request.url} did not answer: {error}") from error
        if not response.is_success:
            raise HostError(f"{response.url} answered {response.text}")
        return response
