"""Why a load took as long as it did, in plain words, and what would help."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..common.units import MIB, format_bytes, format_seconds, format_speed
from ..system import drives
from . import remedies
from .remedies import NO_MEANS, Means, Remedy
from .report import BUILD, COPY, EXTENSION, HASH, HOST, ORIGINS, READ, LoadReport

WORTH_SECONDS = 0.2
_WORTH_SHARE = 0.1
_NOTABLE_SWAP_BYTES = 64 * MIB
_SLOW_COPY_SPEED = 1.5e9
# Assumed speeds, for estimates about hardware that could not be measured.
NVME_SPEED = 2.5e9
_RAM_SPEED = 5e9
_SWAP_SPEED = 300e6


@dataclass(frozen=True)
class Verdict:
    """One cause of a slow load, with its remedy."""

    cause: str  # disk, format, copy, swap, cache, rebuild, hash, ema, fp32, extensions, host or none.
    finding: str
    remedy: str = ""
    saving_seconds: float = 0.0  # An estimate. Those of one load overlap, so they do not add up.
    actions: tuple[str, ...] = ()  # The buttons that carry the remedy out.
    is_remedied: bool = False  # `remedy` then says how.
    subject: str = ""  # The file's name in the list of its role.
    role: str = "checkpoint"

    @classmethod
    def of(cls, cause: str, finding: str, remedy: Remedy, saving_seconds: float) -> "Verdict":
        return cls(cause, finding, remedy.text, saving_seconds, remedy.actions, remedy.is_in_force)

    @property
    def advice(self) -> str:
        if not self.remedy or self.is_remedied:
            return self.remedy
        return f"{self.remedy} That would save about {format_seconds(self.saving_seconds)}."

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}".strip()


def verdicts_on(report: LoadReport, history: Sequence[LoadReport] = (), means: Means = NO_MEANS) -> list[Verdict]:
    """The largest cost first. `history` tells what the same machine has done at other times."""
    if report.error:
        return []
    others = [other for other in history if other is not report and not other.error]
    found = [
        *_reading(report, means),
        *_copying(report),
        *_swapping(report, others, means),
        *_surplus(report, means),
        *_rebuilding(report),
        *_hashing(report),
        *_extensions(report),
        *_host(report),
    ]
    floor = max(WORTH_SECONDS, _WORTH_SHARE * report.seconds)
    worthy = sorted((verdict for verdict in found if verdict.saving_seconds >= floor), key=lambda v: -v.saving_seconds)
    # The cache's verdict refines the disk's, so it follows that one.
    cache = [verdict for verdict in _cache(report, means) if verdict.saving_seconds >= floor]
    return [*worthy[:1], *cache, *worthy[1:]] or [_nothing(report)]


def _nothing(report: LoadReport) -> Verdict:
    origin = "the file" if report.source == "disk" else ORIGINS.get(report.source, report.source)
    pace = f" at {report.speed}" if report.speed else ""
    return Verdict("none", f"Nothing worth fixing: the weights came from {origin}{pace}.")


def _share(seconds: float, report: LoadReport) -> str:
    return f"{format_seconds(seconds)} of {format_seconds(report.seconds)}"


def _wait_for_disk(report: LoadReport) -> tuple[float, int]:
    """Where copying was the slower of the two, the disk was idle for part of the phase. Its first part is the read."""
    phases = [phase for phase in report.phases if phase.kind == READ]
    return sum((phase.parts or [phase])[0].seconds for phase in phases), report.bytes_of(READ)


def _reading(report: LoadReport, means: Means) -> Iterator[Verdict]:
    evidence = report.evidence
    seconds, nbytes = _wait_for_disk(report)
    if evidence.read_bytes:
        speed = format_speed(evidence.read_bytes, evidence.read_seconds)
        what = "staged copy" if report.source == "staged" else "file"
        finding = f"The disk took {_share(seconds, report)}: the {what} is on {evidence.storage}, which gave {speed}."
        if seconds > 2 * nbytes / NVME_SPEED and evidence.storage_kind != drives.SSD:
            remedy = remedies.for_slow_drive(means, evidence.storage_kind, came_from_copy=report.source == "staged")
            yield Verdict.of("disk", finding, remedy, seconds - nbytes / NVME_SPEED)
        else:
            yield Verdict.of("disk", finding, remedies.for_fast_drive(means), seconds - nbytes / _RAM_SPEED)
    elif seconds := report.seconds_of(READ):
        yield Verdict.of(
            "format",
            f"The web UI's own reader took {_share(seconds, report)}, reading and unpacking a .ckpt at {report.speed}.",
            remedies.for_pickle(means),
            seconds - nbytes / NVME_SPEED,
        )


def _copying(report: LoadReport) -> Iterator[Verdict]:
    """From RAM, or from a disk that had to wait for it."""
    seconds = report.seconds_of(COPY)
    if report.evidence.read_bytes:
        seconds += report.seconds_of(READ) - _wait_for_disk(report)[0]
    nbytes = max(report.bytes_of(COPY), report.bytes_of(READ))
    if nbytes < seconds * _SLOW_COPY_SPEED and report.evidence.swapped_bytes < _NOTABLE_SWAP_BYTES:
        yield Verdict(
            "copy",
            f"Copying the weights into place took {_share(seconds, report)}, beyond any time for the disk.",
            "Close programs that keep the processor or the GPU busy. A first load is also slowed by fresh memory.",
            seconds - nbytes / _RAM_SPEED,
        )


def _cache(report: LoadReport, means: Means) -> Iterator[Verdict]:
    evidence = report.evidence
    if evidence.lacking_bytes:
        yield Verdict.of(
            "cache",
            f"The RAM cache is too small to keep this model with the others that you use: its budget is "
            f"{format_bytes(evidence.budget_bytes)}, and it lacked {format_bytes(evidence.lacking_bytes)}.",
            remedies.for_small_cache(means, evidence.budget_bytes + evidence.lacking_bytes),
            report.seconds_of(READ) - report.bytes_of(READ) / _RAM_SPEED,
        )


def _swapping(report: LoadReport, others: Sequence[LoadReport], means: Means) -> Iterator[Verdict]:
    swapped = report.evidence.swapped_bytes
    if swapped < _NOTABLE_SWAP_BYTES:
        return
    calm = [
        other.seconds
        for other in others
        if (other.checkpoint, other.source) == (report.checkpoint, report.source)
        and other.evidence.swapped_bytes < _NOTABLE_SWAP_BYTES
    ]
    saving = report.seconds - statistics.median(calm) if calm else min(swapped / _SWAP_SPEED, report.seconds / 2)
    yield Verdict.of(
        "swap",
        f"RAM ran short: the system swapped {format_bytes(swapped)} during this load.",
        remedies.for_swapping(means),
        saving,
    )


def _surplus(report: LoadReport, means: Means) -> Iterator[Verdict]:
    evidence = report.evidence
    if not evidence.read_bytes:
        return
    if evidence.surplus_bytes:
        yield Verdict.of(
            "fp32",
            f"The file holds more precision than the model uses: {format_bytes(evidence.surplus_bytes)} of "
            f"{format_bytes(evidence.read_bytes)} were read only to be rounded away.",
            remedies.for_surplus(means, "fp16"),
            _wait_for_disk(report)[0] * evidence.surplus_bytes / evidence.read_bytes,
        )
    if evidence.ema_bytes:
        yield Verdict.of(
            "ema",
            f"{format_bytes(evidence.ema_bytes)} of the file are EMA weights, which no image uses. The switch skips "
            "them, but they are read once for the hash, which the first infotext waits for.",
            remedies.for_surplus(means, "pruned"),
            evidence.read_seconds * evidence.ema_bytes / evidence.read_bytes,
        )


def _rebuilding(report: LoadReport) -> Iterator[Verdict]:
    if reason := report.evidence.rebuilt_because:
        seconds = report.seconds_of(BUILD)
        yield Verdict(
            "rebuild",
            f"Building a new model took {_share(seconds, report)}, because {reason}.",
            "Switch among models of one kind in a row, which are overwritten in place.",
            seconds,
        )


def _hashing(report: LoadReport) -> Iterator[Verdict]:
    seconds = report.seconds_of(HASH)
    yield Verdict(
        "hash",
        f"Waiting for the file's SHA-256 took {_share(seconds, report)}. That happens once for each file.",
        "Preload new models before you need them, or start with --no-hashing, which leaves the hash out of images.",
        seconds,
    )


def _extensions(report: LoadReport) -> Iterator[Verdict]:
    if phases := [phase for phase in report.phases if phase.kind == EXTENSION]:
        slowest = max(phases, key=lambda phase: phase.seconds)
        yield Verdict(
            "extensions",
            f"Other extensions took {_share(report.seconds_of(EXTENSION), report)}. The slowest step: {slowest.name}.",
            "Update that extension, or switch it off while you do not need it.",
            slowest.seconds,
        )


def _host(report: LoadReport) -> Iterator[Verdict]:
    own_kinds = (HOST,) if report.evidence.rebuilt_because else (HOST, BUILD)
    phases = [phase for phase in report.phases if phase.kind in own_kinds]
    if not phases:
        return
    slowest, seconds = max(phases, key=lambda phase: phase.seconds), report.seconds_of(*own_kinds)
    finding = f"The web UI's own steps took {_share(seconds, report)}. The slowest: {slowest.name}."
    if slowest.kind == BUILD:
        remedy = "Leave it running: only its first load has to build the model."
        yield Verdict("host", finding, remedy, report.seconds_of(BUILD))
    elif seconds > report.seconds_of(COPY):
        yield Verdict("host", finding, _host_remedy(slowest.name), slowest.seconds)


def _host_remedy(step: str) -> str:
    if "VAE" in step and "external" in step:
        return "Put the VAE on a faster drive, or use the checkpoint's own."
    if "once for each" in step:
        return "Nothing is needed: the answer is remembered for the next load."
    if "embeddings" in step:
        return "Move the embeddings that you do not use out of their folder."
    if "LoRAs" in step and "first use" in step:
        return "Use fewer LoRAs: they are merged into each new checkpoint."
    return "Only switching less often avoids it, so make all the images of one model in a row."
