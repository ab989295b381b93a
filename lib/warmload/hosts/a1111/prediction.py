"""Remembering whether an SD 2 file predicts v, which the host finds out by running its whole UNet."""

from collections.abc import Callable

from modules import cache

from ...checkpoint.identity import FileIdentity

STORE = "warmload-v-prediction-1"  # A section of the host's own cache. The number is the format's version.


def predicts_v(file: FileIdentity, probe: Callable[[], bool]) -> bool:
    store, version = cache.cache(STORE), [file.size, file.modified_ns]
    remembered = store.get(str(file.path))
    if isinstance(remembered, dict) and remembered.get("file") == version:
        return bool(remembered["predicts_v"])
    answer = bool(probe())
    store[str(file.path)] = {"file": version, "predicts_v": answer}
    return answer
