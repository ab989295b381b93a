"""Verdicts whose remedies fit the file, the host and the moment."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ..store.budget import cache_budget
from ..system.memory import measure_memory
from ..timing.job_verdicts import with_verdict_on_add_ons
from ..timing.remedies import OPTIMISE, Means
from ..timing.report import LoadReport
from ..timing.timeline import FileRead, JobReport
from ..timing.verdicts import Verdict, verdicts_on
from .add_ons.library import Library
from .catalog.catalog import Catalog, Model
from .host import Host
from .optimiser import conversion_for
from .residency import Residency
from .service import Service
from .settings import RAM_BUDGET
from .stager import Stager
from .warming import Warming


class Advisor:
    """It finds the `Means` for a verdict's file."""

    def __init__(
        self,
        service: Service,
        host: Host,
        catalog: Catalog,
        warming: Warming,
        stager: Stager,
        libraries: Mapping[str, Library],
    ) -> None:
        self._service = service
        self._host = host
        self._catalog = catalog
        self._warming = warming
        self._stager = stager
        self._libraries = libraries

    def on_load(self, report: LoadReport) -> list[Verdict]:
        history = self._service.log.reports
        plain = verdicts_on(report, history)
        if all(verdict.cause == "none" for verdict in plain):
            return plain
        means, name = self._for_budget(report.checkpoint), self._catalog.usual_name(report.checkpoint)
        if (model := self._catalog.models.get(name)) is not None and not model.problem:
            means = self._for_checkpoint(model, means)
        return [replace(verdict, subject=name) for verdict in verdicts_on(report, history, means)]

    def on_job(self, job: JobReport) -> JobReport:
        return with_verdict_on_add_ons(job, self._host.advice, self._for_add_on)

    def _for_budget(self, name: str) -> Means:
        store = self._service.store
        may_change, chosen = store.is_enabled and not self._host.why_frozen(RAM_BUDGET), store.chosen_budget_bytes
        return Means(
            can_raise_budget=may_change
            and chosen is not None
            and cache_budget(measure_memory(), store.filled_bytes) > chosen,
            can_lower_budget=may_change and store.held_bytes > 0,
            has_other_pins=any(other != name and other in self._catalog.models for other in self._warming.pins.names),
            budget_bytes=store.budget_bytes,
        )

    def _for_checkpoint(self, model: Model, means: Means) -> Means:
        fits, is_pinned = self._warming.why_no_room(model) is None, model.name in self._warming.pins.names
        name = PurePosixPath(model.name)
        smaller = (str(name.with_name(f"{name.stem}-{kind}.safetensors")) for kind in ("fp16", "pruned"))
        return replace(
            means,
            stays_warm=fits and is_pinned,
            is_staged=self._is_staged(model.path),
            optimised_name=next((each for each in smaller if each in self._catalog.models), None),
            can_pin=fits and not is_pinned,
            can_preload=fits and not Residency(self._service, self._warming.modules).is_warm(model),
            can_stage=self._stager.has_drive_for(model.path),
            can_optimise=conversion_for(model) == OPTIMISE and model.found.is_in_writable_folder,
        )

    def _for_add_on(self, file: FileRead) -> Means:
        store, is_pinned = self._service.store, file.listed_as in self._libraries[file.role].pins.names
        if (path := self._service.jobs.paths.get((file.role, file.listed_as))) is None:
            return Means()
        fits = (
            store.is_enabled and self._warming.pinned_bytes() + file.bytes_read * (not is_pinned) <= store.budget_bytes
        )
        return Means(
            stays_warm=fits and is_pinned,
            is_staged=self._is_staged(path),
            can_pin=fits and not is_pinned,
            can_stage=self._stager.has_drive_for(path),
        )

    def _is_staged(self, path: Path) -> bool:
        staging = self._service.staging
        return staging is not None and (path in staging.versions or path in staging.being_written)
