"""Remembering whether an SD 2 file predicts v, which the host finds out by running its whole UNet."""

from collections.abc import Callable

from modules import cache

from ...system.identity import FileIdentity

STORE = "warmload-v-prediction-2"  # A section of the host's own cache. The number is the format's version.
_STORE_OF_FORMAT_1 = "warmload-v-prediction-1"


def remembered(file: FileIdentity) -> bool | None:
    if (entry := cache.cache(STORE).get(str(file.path))) is not None:
        return _answer_in(entry, file.stamp)
    # Format 1 knows only the size and the date, so it answers once, and for the file that is there now.
    answer = _answer_in(cache.cache(_STORE_OF_FORMAT_1).get(str(file.path)), list(file.version))
    if answer is not None:
        _remember(file, answer)
    return answer


def predicts_v(file: FileIdentity, probe: Callable[[], bool]) -> bool:
    answer = remembered(file)
    if answer is None:
        answer = bool(probe())
        _remember(file, answer)
    return answer


def _answer_in(entry: object, version: object) -> bool | None:
    answer = entry.get("predicts_v") if isinstance(entry, dict) and entry.get("file") == version else None
    return answer if isinstance(answer, bool) else None


def _remember(file: FileIdentity, answer: bool) -> None:
    cache.cache(STORE)[str(file.path)] = {"file": file.stamp, "predicts_v": answer}
