"""An extension for both hosts of a benchmark. GET /first-step gives the time of the first step since the last GET."""

import time

from modules import script_callbacks

_steps: list[float] = []


def _take() -> float | None:
    first, _steps[:] = next(iter(_steps), None), []
    return first


script_callbacks.on_cfg_denoiser(lambda parameters: _steps.append(time.time()))
script_callbacks.on_app_started(lambda demo, app: app.add_api_route("/first-step", _take))
