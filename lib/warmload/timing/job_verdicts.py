"""Why a job waited for its add-ons and for the web UI's handling of weights, and what would help."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ..common.units import format_seconds, format_speed
from .timeline import CHECKPOINT, MERGE, MOVE, JobReport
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
    """The largest cost first. `repeated` is the previous job, if no model has been loaded since that one's."""
    found = list(_slow_add_ons(job, advice))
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
    return sorted((each for each in found if each.saving_seconds >= WORTH_SECONDS), key=lambda v: -v.saving_seconds)


def _slow_add_ons(job: JobReport, advice: Advice) -> Iterator[Verdict]:
    if not (files := [file for file in job.files if file.role != CHECKPOINT and file.storage]):
        return
    slowest, seconds = max(files, key=lambda file: file.seconds), sum(file.seconds for file in files)
    others = f" and {len(files) - 1} more" * (len(files) > 1)
    flag = advice.folder_flags.get(slowest.role)
    yield Verdict(
        "add-on",
        f"Waiting for {slowest.name}{others} took {format_seconds(seconds)}: it is on {slowest.storage}, which gave "
        f"{format_speed(slowest.bytes_read, slowest.read_seconds)}.",
        "Pin it in the table, or set a staging folder on a fast drive in Settings."
        + f" Or move its folder to an NVMe drive, and start the web UI with {flag}." * bool(flag),
        seconds - sum(file.bytes_read for file in files) / NVME_SPEED,
    )
