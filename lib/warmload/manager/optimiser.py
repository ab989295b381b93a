"""Optimise and Merge: writing a smaller or a single file beside a model, which stays as it is."""

import logging
import os
import threading
import time
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch

from ..common.console import logger
from ..common.errors import CheckpointError, ReadStoppedError
from ..common.units import format_bytes
from ..convert.companions import companion_in_the_way, draws_with_ema
from ..convert.output import require_room_for
from ..convert.plan import ConversionPlan, plan_conversion
from ..convert.run import convert
from ..convert.source import open_source
from ..formats.shards import is_parsed_by_us, merged_stem
from ..timing.log import explain
from ..timing.recorder import Recorder
from .catalog.catalog import Model
from .errors import RefusedError
from .host import Host
from .service import Service

MERGE, OPTIMISE = "merge", "optimise"

_WORTH_SHARE = 0.01
_POLL_SECONDS = 0.05


class Offer(NamedTuple):
    plan: ConversionPlan
    output: Path
    text: str


def conversion_for(model: Model) -> str | None:
    """What is worth offering, judged without reading the file."""
    facts = model.facts
    if facts is None or model.is_incomplete or not is_parsed_by_us(model.name) or not facts.used_bytes:
        return None
    if model.found.shards:
        return MERGE
    return OPTIMISE if any(word in facts.precision for word in ("fp32", "fp64", "EMA")) else None


class Optimiser:
    """One conversion at a time, which waits while a load needs the disk."""

    def __init__(self, service: Service, host: Host) -> None:
        self.running: Recorder | None = None
        self.outcome: tuple[str, bool] | None = None  # Of the last one: a sentence, and whether all went well.
        self._service = service
        self._host = host
        self._lock = threading.Lock()
        self._cancelled = threading.Event()

    def offer(self, model: Model) -> Offer:
        if conversion_for(model) is None:
            raise RefusedError(model.problem or f"{model.name} has neither fp32 nor EMA weights that could be removed.")
        try:
            source = open_source(model.path)
            if model.found.shards:
                plan, folder = plan_conversion(source), model.path.parents[model.name.count("/")]
                output = self._unused_name(model, folder, merged_stem(PurePosixPath(model.name)))
            else:
                plan = plan_conversion(
                    source, torch.float16, drop_ema=not draws_with_ema(model.path), only_to_shrink=True
                )
                output = self._unused_name(
                    model, model.path.parent, f"{model.path.stem}-{'fp16' if plan.cast_tensors else 'pruned'}"
                )
                if plan.size > source.file.size * (1 - _WORTH_SHARE):
                    raise RefusedError(f"{model.name} would hardly get smaller.")
            require_room_for(output, plan.size)
        except CheckpointError as error:
            raise RefusedError(str(error)) from error
        return Offer(plan, output, " ".join([_describe(plan, output), *plan.notes]))

    def start(self, model: Model) -> None:
        with self._lock:
            if self.running is not None:
                raise RefusedError(f"{self.running.checkpoint} is being written. Wait for it, or cancel it.")
            offer = self.offer(model)
            self._cancelled.clear()
            self.running, self.outcome = Recorder(offer.output.name), None
            threading.Thread(
                target=self._run, args=(offer, self.running), name="warmload-optimise", daemon=True
            ).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def _run(self, offer: Offer, recorder: Recorder) -> None:
        def wait_for_turn() -> None:
            while self._service.needs_disk() and not self._cancelled.is_set():
                with recorder.waiting.working():
                    time.sleep(_POLL_SECONDS)
            if self._cancelled.is_set():
                raise ReadStoppedError

        name = offer.output.name
        try:
            written = convert(offer.plan, offer.output, recorder.advance, wait_for_turn, self._host.namesake_vae)
            outcome = " ".join([f"{name} is written, {format_bytes(written.size)}.", *written.notes]), True
        except ReadStoppedError:
            outcome = f"Writing {name} was cancelled, and nothing of it is left.", True
        except Exception as error:
            outcome = f"{name} was not written. {explain(error)}", False
        message, succeeded = outcome
        logger.log(logging.INFO if succeeded else logging.ERROR, message)
        self.outcome, self.running = outcome, None

    def _unused_name(self, model: Model, folder: Path, stem: str) -> Path:
        def is_free(path: Path) -> bool:
            return not os.path.lexists(path) and not companion_in_the_way(model.path, path, self._host.namesake_vae)

        return next(filter(is_free, (folder / f"{stem}{f'-{n}' * (n > 1)}.safetensors" for n in count(1))))


def _describe(plan: ConversionPlan, output: Path) -> str:
    file, size = plan.source.file, format_bytes(plan.size)
    if file.shards:
        return f"This merges {len(file.shards)} files into {output.name}, {size}, with the same values. They stay."
    changes = ["casts the weights to fp16"] * bool(plan.cast_tensors)
    changes += ["drops the EMA weights"] * bool(plan.dropped_tensors)
    saving = file.size - plan.size
    caveat = ", and where the web UI runs a part in more than fp16, images may differ slightly" * bool(
        plan.cast_tensors
    )
    return (
        f"This {' and '.join(changes)}: {size} in place of {format_bytes(file.size)}, which saves "
        f"{format_bytes(saving)} ({saving / file.size:.0%}). The original stays. The new file, {output.name}, "
        f"has a hash of its own{caveat}."
    )
