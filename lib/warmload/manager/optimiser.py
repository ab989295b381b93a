"""Optimise and Merge: writing a smaller or a single file beside a model, which stays as it is."""

import logging
import os
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch

from ..common.console import logger
from ..common.errors import CheckpointError, ReadStoppedError
from ..common.units import format_bytes
from ..convert.companions import FindVae, companion_in_the_way, draws_with_ema
from ..convert.output import require_room_for
from ..convert.plan import ConversionPlan, plan_conversion
from ..convert.run import convert
from ..convert.source import open_source
from ..formats.shards import merged_stem
from ..formats.weight_file import format_for
from ..loader.scheduler import DiskScheduler, Job, Priority
from ..system import drives
from ..timing.log import explain
from ..timing.recorder import Recorder
from ..timing.remedies import OPTIMISE
from .catalog.catalog import Model
from .errors import RefusedError
from .host import Host
from .service import Service

MERGE = "merge"
READ_ONLY = "Its folder is read-only, so no new file can be written beside it."

_WORTH_SHARE = 0.01


class Offer(NamedTuple):
    """A conversion that the user has yet to confirm."""

    plan: ConversionPlan
    output: Path
    text: str


def conversion_for(model: Model) -> str | None:
    """What is worth offering, judged without reading the file."""
    facts = model.facts
    if facts is None or model.is_incomplete or not format_for(model.name).is_streamed or not facts.used_bytes:
        return None
    if model.found.shards:
        return MERGE
    return OPTIMISE if any(word in facts.precision for word in ("fp32", "fp64", "EMA")) else None


class ConvertJob(Job):
    """Writes what was offered, in its turn."""

    def __init__(self, scheduler: DiskScheduler, offer: Offer, find_vae: FindVae) -> None:
        super().__init__(scheduler, Priority.CONVERT, offer.plan.source.file.path)
        self.recorder = Recorder(offer.output.name)
        self.outcome: tuple[str, bool] | None = None  # A sentence, and whether all went well.
        self._offer = offer
        self._find_vae = find_vae

    def run(self) -> None:
        plan, output, _ = self._offer
        try:
            written = convert(plan, output, self._advance, self._before_each_read, self._find_vae)
            outcome = " ".join([f"{output.name} is written, {format_bytes(written.size)}.", *written.notes]), True
        except ReadStoppedError:
            outcome = f"Writing {output.name} was cancelled, and nothing of it is left.", True
        except Exception as error:
            outcome = f"{output.name} was not written. {explain(error)}", False
        logger.log(logging.INFO if outcome[1] else logging.WARNING, "%s", outcome[0])
        self.outcome = outcome

    def _advance(self, done_bytes: int, total_bytes: int) -> None:
        self.recorder.advance(done_bytes, total_bytes)
        if done_bytes == total_bytes:  # Flushing the new file takes long, and is no read.
            self.end_turn()

    def _before_each_read(self) -> None:
        with self.recorder.waiting.working():
            self.wait_for_turn()


class Optimiser:
    """Offers conversions, and runs one at a time."""

    def __init__(self, service: Service, host: Host) -> None:
        self._scheduler = service.scheduler
        self._host = host
        self._job: ConvertJob | None = None  # The latest.

    @property
    def running(self) -> Recorder | None:
        return self._job.recorder if self._job and not self._job.outcome else None

    @property
    def outcome(self) -> tuple[str, bool] | None:
        return self._job.outcome if self._job else None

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
            if not drives.can_write_in(output.parent):
                raise RefusedError(READ_ONLY)
            require_room_for(output, plan.size)
        except CheckpointError as error:
            raise RefusedError(str(error)) from error
        return Offer(plan, output, " ".join([_describe(plan, output), *plan.notes]))

    def start(self, model: Model) -> str:
        """Returns the new file's name."""
        self._require_idle()
        job = ConvertJob(self._scheduler, self.offer(model), self._host.namesake_vae)
        with self._scheduler.changing():
            self._require_idle()
            self._scheduler.start(job)
            self._job = job
        return job.recorder.checkpoint

    def cancel(self) -> None:
        if self._job is not None:
            self._job.cancel()

    def _require_idle(self) -> None:
        if (running := self.running) is not None:
            raise RefusedError(f"{running.checkpoint} is being written. Wait for it, or cancel it.")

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
