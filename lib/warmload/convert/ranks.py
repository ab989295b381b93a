"""Whether a set of per-rank files is the whole save.

No file records the number of ranks or a tensor's whole shape, so a missing last rank leaves no gap.
"""

from collections.abc import Sequence

from ..common.errors import CheckpointError, IncompleteError
from ..formats.index import RANK_FILE

ONE_SAVE = "The folder must hold all the files of one save, and no others."


def why_incomplete(folder: str, names: Sequence[str], ranks: int | None, file_count: int | None) -> str | None:
    """Why the set may be incomplete, given the numbers that the user states. Raises if it is plainly wrong."""
    places, parts = _places(names)
    seen = max(rank for rank, _ in places)
    if ranks is None:
        return (
            f"{folder} has slices up to rank {seen}, and such files do not record how many ranks there were. "
            "If one is missing, the merged model would be cut short. State how many processes saved it: "
            "`warmload convert FOLDER OUTPUT --ranks N`."
        )
    if seen > ranks:
        raise CheckpointError(f"{folder} has slices of rank {seen}, but --ranks is {ranks}. {ONE_SAVE}")
    if file_count is not None and file_count != len(names):
        raise CheckpointError(f"{folder} has {len(names)} files of slices, but --files is {file_count}. {ONE_SAVE}")
    absent = _first_absent(places, ranks, parts)
    if absent is None or file_count is not None:
        return None
    return (
        f"{absent} is not in {folder}. Copy it there. If the save never wrote it, because that rank held nothing "
        "of that part, also state how many files it wrote, with --files N."
    )


def absent_file(names: Sequence[str]) -> str | None:
    """One that the others' names imply."""
    places, parts = _places(names)
    return _first_absent(places, max(rank for rank, _ in places), parts)


def _places(names: Sequence[str]) -> tuple[set[tuple[int, int]], int]:
    """Each file's rank and part, and the number of parts. A renamed file counts as one rank."""
    matches = [match for name in names if (match := RANK_FILE.fullmatch(name))]
    if not matches:
        return {(rank, 1) for rank in range(1, len(names) + 1)}, 1
    places = {(int(match["rank"]), int(match["part"])) for match in matches}
    parts = int(matches[0]["parts"])
    for match in matches:
        if int(match["parts"]) != parts or not int(match["rank"]) or not 1 <= int(match["part"]) <= parts:
            raise CheckpointError(f"{match[0]} is not numbered as a file of this save would be. {ONE_SAVE}")
    if unseen := set(range(1, parts + 1)) - {part for _, part in places}:
        raise IncompleteError(f"{_file_name(1, min(unseen), parts)} is missing, from every rank. {ONE_SAVE}")
    return places, parts


def _first_absent(places: set[tuple[int, int]], ranks: int, parts: int) -> str | None:
    expected = ((rank, part) for rank in range(1, ranks + 1) for part in range(1, parts + 1))
    return next((_file_name(*place, parts) for place in expected if place not in places), None)


def _file_name(rank: int, part: int, parts: int) -> str:
    return f"shard-{rank:05}-model-{part:05}-of-{parts:05}.safetensors"
