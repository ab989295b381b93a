"""The peer benchmark's results: its bars, and its table, JSON and chart."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bars import Bar, spread
from warmload.cli.benchmark.cases import PLAIN_COPY, SAFETENSORS, WARMLOAD, WARMLOAD_FILLING
from warmload.common.units import MIB

HDD, NAS, LOCAL, CACHED, WARM = STORAGES = ("hdd", "nas", "local", "cached", "warm")
PLAIN_READ = "plain read"

NOT_LOCKED = "Warmload, pages not locked"
MEAN_BAR = 0.9

_PEER_BAR = 1.02
_CAST_BAR = 1.2  # Of mapping, where the CPU casts a cached file.
_NOT_LOCKED_BAR = 2.5
_BASELINES = {  # What needs no other loader, with the most that Warmload may take beside it, on a CPU and on a GPU.
    HDD: (PLAIN_READ, 1.05, 1.05),
    NAS: (PLAIN_READ, 1.10, 1.10),
    LOCAL: (PLAIN_READ, 1.10, 1.15),
    CACHED: (SAFETENSORS, 1.2, 1.2),
    WARM: (PLAIN_COPY, 1.15, 1.15),
}
_LIMITS = (PLAIN_READ, PLAIN_COPY)
OURS = (WARMLOAD, WARMLOAD_FILLING, NOT_LOCKED)


@dataclass(frozen=True)
class Result:
    file: str
    storage: str
    loader: str
    setting: str
    seconds: list[float]
    peak_ram_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def bars_for(
    results: Sequence[Result], titles: Mapping[str, str], *, on_gpu: bool, is_cast: bool
) -> Iterator[tuple[Bar, bool]]:
    """Those of one file, each with whether it counts towards the geometric mean."""
    for storage, title in titles.items():
        found = {result.loader: result for result in results if result.storage == storage}
        if not found:
            continue
        ours, label = found[WARMLOAD], f"{results[0].file}, {title}"
        baseline, *limits = _BASELINES[storage]
        if peers := [result for name, result in found.items() if name not in (*OURS, *_LIMITS)]:
            fastest = min(peers, key=lambda result: result.median)
            casts_on_cpu = storage == CACHED and is_cast and not on_gpu
            yield _bar(label, ours, fastest, _CAST_BAR if casts_on_cpu else _PEER_BAR), True
        if baseline in found and not (peers and storage == CACHED):
            yield _bar(label, ours, found[baseline], limits[on_gpu]), False
        if not_locked := found.get(NOT_LOCKED):
            yield _bar(f"{label}, pages not locked", not_locked, found[baseline], _NOT_LOCKED_BAR), False
        if filling := found.get(WARMLOAD_FILLING):
            yield _bar(f"{label}, filling the cache", filling, ours, 1.05 if storage in (HDD, NAS) else None), False


def _bar(label: str, ours: Result, other: Result, limit: float | None) -> Bar:
    return Bar(label, ours.seconds, other.loader, other.seconds, limit)


def write_results(
    results: Sequence[Result], gaps: Sequence[str], titles: Mapping[str, str], machine: Mapping[str, str], to: Path
) -> None:
    to.mkdir(parents=True, exist_ok=True)
    document = {"machine": machine, "storage": titles, "results": list(map(asdict, results)), "not_run": gaps}
    (to / "peers.json").write_text(json.dumps(document, indent=1), encoding="utf-8")
    rows = ["| File | Storage | Loader | Setting | Time | Peak RAM |", "|---|---|---|---|---|---|"]
    for each in results:
        cells = (each.file, titles[each.storage], each.loader, each.setting, spread(each.seconds))
        rows.append(f"| {' | '.join(cells)} | {each.peak_ram_bytes / MIB:,.0f} MiB |")
    rows += [f"\nNot run: {gap}." for gap in gaps]
    (to / "peers.md").write_text("\n".join(rows) + "\n", encoding="utf-8")
    _draw(results, titles, to / "peers.png")


def _draw(results: Sequence[Result], titles: Mapping[str, str], path: Path) -> None:
    from matplotlib.figure import Figure

    files = list(dict.fromkeys(result.file for result in results))
    storages = [storage for storage in titles if any(result.storage == storage for result in results)]
    figure = Figure(figsize=(5 * len(files), 2.3 * len(storages)), layout="constrained")
    for storage, row in zip(storages, figure.subplots(len(storages), len(files), squeeze=False), strict=True):
        for file, axes in zip(files, row, strict=True):
            shown = [result for result in results if (result.file, result.storage) == (file, storage)]
            if not shown:
                axes.set_axis_off()
                continue
            drawn = axes.barh(
                [result.loader for result in shown],
                [result.median for result in shown],
                xerr=[[r.median - min(r.seconds) for r in shown], [max(r.seconds) - r.median for r in shown]],
                color=["C1" if r.loader in OURS else "0.75" if r.loader in _LIMITS else "C0" for r in shown],
            )
            axes.bar_label(drawn, [f"{result.median:.2f} s" for result in shown], padding=3, fontsize=8)
            axes.set_title(f"{file}, {titles[storage]}", fontsize=10, loc="right", parse_math=False)
            axes.tick_params(labelsize=8)
            axes.margins(x=0.2)
            axes.invert_yaxis()
    figure.savefig(path, dpi=90)
