"""Telling the user, in a job's result and the tab, about an add-on that the web UI has left out."""

import re
from collections.abc import Callable
from typing import Any

from ....common.errors import first_line
from ....manager.roles import CONTROLNET, LORA, VAE, AddOn
from ....timing.job_log import JobLog
from ...patches import Function
from ..prompts import forget_cached_prompts
from .requests import add_on_at

_IN_INFOTEXT = "Add-on errors"
_LEFT_OUT_BY_A1111 = {CONTROLNET: "any ControlNet"}
_LEFT_OUT_BY_FORKS = {LORA: "any LoRA", CONTROLNET: "it and the units after it"}
# How the web UI's reports begin.
_LOADING_A_LORA = "loading network "
_APPLYING_LORAS = "activating extra network lora with"
_FOLDERS_OF_A_MODEL = re.compile(
    r"""(?<![^\s'"(])(?:[a-z]:)?[\\/].*?(?=[^\\/]+\.(?:safetensors|ckpt|pth?|bin|gguf)\b)""", re.IGNORECASE
)


class Problems:
    """The web UI prints such an error and goes on, except for a VAE."""

    def __init__(self, log: JobLog, current_request: Callable[[], Any], *, is_fork: bool) -> None:
        self._log = log
        self._current_request = current_request
        self._is_fork = is_fork
        self._causes: dict[AddOn, str] = {}  # In the running job. A later error follows from the first.
        self._lacks_lora = False

    def note(self, add_on: AddOn, cause: str) -> None:
        if add_on.role != VAE:
            left_out = _LEFT_OUT_BY_FORKS if self._is_fork else _LEFT_OUT_BY_A1111
            self._tell(add_on.role, self._causes.setdefault(add_on, cause), left_out.get(add_on.role, "it"))

    def display(self, original: Function, e: Exception, task: object, **kwargs: Any) -> Any:
        """Stands in for `errors.display`. A LoRA may be whole, and still be one that the web UI cannot use."""
        if self._log.running is not None:
            self._note_report(e, str(task))
        return original(e, task, **kwargs)

    def end_job(self) -> None:
        if self._lacks_lora:
            forget_cached_prompts()
        self._causes.clear()
        self._lacks_lora = False

    def _note_report(self, error: Exception, task: str) -> None:
        if task.startswith(_LOADING_A_LORA) and not self._is_fork:  # A fork may have it merged already.
            lora = add_on_at(LORA, task.removeprefix(_LOADING_A_LORA))
            self.note(lora, f"{lora.path.name} could not be used ({first_line(error) or type(error).__name__}).")
        elif task.startswith(_APPLYING_LORAS) and not (self._is_fork and any(a.role == LORA for a in self._causes)):
            # Any other error may quote the prompt.
            detail = first_line(error) if isinstance(error, OSError) else f"{type(error).__name__}, see the console"
            self._tell(LORA, f"A LoRA could not be applied ({detail}).", "any LoRA")

    def _tell(self, role: str, cause: str, left_out: str) -> None:
        if role == LORA:  # Its tag is the same in a job that has it, but the text encoder's weights are not.
            self._lacks_lora = True
            forget_cached_prompts()
        text = f"{_FOLDERS_OF_A_MODEL.sub('', cause)} The web UI went on without {left_out}."  # Images get shared.
        self._log.note_problem(text)
        if (request := self._current_request()) is not None:
            request.comment(text)
            earlier = request.extra_generation_params.get(_IN_INFOTEXT, "")  # An API client gets no comments.
            request.extra_generation_params[_IN_INFOTEXT] = earlier if text in earlier else f"{earlier} {text}".strip()
