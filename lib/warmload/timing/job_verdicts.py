"""Why a job waited for its add-ons and for the web UI's handling of weights, and what would help."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ..common.units import format_seconds, format_speed
from .remedies import Means, for_slow_drive
from .timeline import CHECKPOINT, MERGE, MOVE, FileRead, JobReport
from .verdicts import NVME_SPEED, WORTH_SECONDS, Verdict


@dataclass(frozen=True)
class Advice:
    """One web UI's own settings, as the ends of remedies."""

    folder_flags: Mapping[str, str] = field(default_factory=dict)  # By role.
    on_merging: str = ""
    on_moving: str = ""


def verdicts_on_job(
    job: JobReport, repeated: JobReport | None, advice: Advice, *, has_same_loras: bool
) -> list[Verdict]:
    """Those that need no `Means`. `repeated` is the previous job, if no model has been loaded since that one's."""
    found = []
    if repeated is not None and has_same_loras:
        seconds = job.seconds_of(MERGE)
        finding = f"The LoRAs are merged again at every image, which took {format_seconds(seconds)}."
        remedy = "Use the same LoRAs and weights in the hires prompt, and in extensions that redraw parts."
        found.append(Verdict("merge", finding, f"{remedy} {advice.on_merging}".strip(), seconds))
    if repeated is not None and repeated.seconds_of(MOVE) >= WORTH_SECONDS:
        seconds = job.seconds_of(MOVE)
        finding = f"Weights move between RAM and VRAM at every image, which took {format_seconds(seconds)}."
        remedy = "A smaller or quantised model, or text encoder, may stay in VRAM."
        found.append(Verdict("move", finding, f"{advice.on_moving} {remedy}".strip(), seconds))
    return _worthy(found)


def with_verdict_on_add_ons(job: JobReport, advice: Advice, means_for: Callable[[FileRead], Means]) -> JobReport:
    if not (files := [file for file in job.files if file.role != CHECKPOINT and file.storage]):
        return job
    slowest, seconds = max(files, key=lambda file: file.seconds), sum(file.seconds for file in files)
    others = f" and {len(files) - 1} more" * (len(files) > 1)
    flag = advice.folder_flags.get(slowest.role)
    move = f"Move its folder to an NVMe drive, and start the web UI with {flag}." if flag else ""
    verdict = Verdict.of(
        "add-on",
        f"Waiting for {slowest.name}{others} took {format_seconds(seconds)}: it is on {slowest.storage}, which gave "
        f"{format_speed(slowest.bytes_read, slowest.read_seconds)}.",
        for_slow_drive(means_for(slowest), "", move=move),
        seconds - sum(file.bytes_read for file in files) / NVME_SPEED,
    )
    verdicts = _worthy([*job.verdicts, replace(verdict, subject=slowest.listed_as, role=slowest.role)])
    return replace(job, verdicts=tuple(verdicts))


def _worthy(verdicts: list[Verdict]) -> list[Verdict]:
    """The largest cost first."""
    return sorted((each for each in verdicts if each.saving_seconds >= WORTH_SECONDS), key=lambda v: -v.saving_seconds)
