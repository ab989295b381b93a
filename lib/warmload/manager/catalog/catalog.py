"""The files of one role in all its folders, kept current in the background."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from ...formats.damage import KNOWN_DAMAGE
from ...system.links import LINKS_IN_USE, Links
from ..roles import CHECKPOINT
from .arrivals import SETTLE_SECONDS, Arrival
from .facts import Facts, KnownFacts
from .folder import Accepts, Found
from .names import one_name_each
from .renames import renames
from .watch import Folder, FolderWatch

_TICK_SECONDS = 0.1
_BATCH_SECONDS = 0.2
_RETRY_SECONDS = 30
_FEW = 50


@dataclass(frozen=True)
class Model:
    """One file of the list."""

    name: str
    folder: Path  # The models folder that lists it.
    found: Found
    facts: Facts | None  # None until its header is read.
    is_arriving: bool = False
    namesakes: tuple[Path, ...] = ()  # In other models folders. This one hides them.
    earlier_paths: tuple[Path, ...] = ()  # From which it was seen to be renamed.

    @property
    def path(self) -> Path:
        return self.found.path

    @property
    def damage(self) -> str | None:
        """What a read of its weights has found."""
        known = (KNOWN_DAMAGE.of(file.path, *file.version) for file in self.found.shards or [self.found])
        return next((damage.message for damage in known if damage), None)

    @property
    def is_incomplete(self) -> bool:
        return self.is_arriving or self.found.is_unfinished or bool(self.facts and self.facts.is_incomplete)

    @property
    def problem(self) -> str | None:
        is_held = self.is_arriving and self.facts is not None and self.facts.may_pass
        problem = self.found.problem or (self.facts and not is_held and self.facts.problem)
        if self.is_incomplete and not self.found.problem:
            return f"Incomplete: {problem or f'{self.path.name} is still being written.'}"
        return problem or self.damage


class Catalog:
    """The list of files. `models` is replaced whole, so readers need no lock, and no start or load waits.

    Each folder's headers are read by a thread of its own, so that a stalled mount holds up no other.
    While `is_loading`, the disk is left alone. While `is_working`, only the headers of new files and
    of those on screen are read, since parsing thousands would slow the sampler.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        accepts: Accepts,
        state_folder: Path,
        is_loading: Callable[[], bool] = lambda: False,
        is_working: Callable[[], bool] = lambda: False,
        role: str = CHECKPOINT,
    ) -> None:
        self.models: dict[str, Model] = {}
        self.known = KnownFacts(state_folder, role)
        self.links = Links(folders)
        self._is_loading = is_loading
        self._is_working = is_working
        self._watches = [
            FolderWatch(path, accepts, self._merge, lambda: not is_loading()) for path in dict.fromkeys(folders)
        ]
        self._lock = threading.Lock()
        self._first_seen: set[FolderWatch] = set()
        self._arrivals: dict[str, Arrival] = {}
        self._urgent: dict[str, None] = {}
        self._woken = {watch.path: threading.Event() for watch in self._watches}
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        LINKS_IN_USE.append(self.links)
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=(folder, self._stopped), name="warmload-catalog", daemon=True)
            for folder in self._woken
        ]
        for thread in self._threads:
            thread.start()
        for watch in self._watches:
            watch.start()

    def stop(self) -> None:
        if self.links in LINKS_IN_USE:
            LINKS_IN_USE.remove(self.links)
        self._stopped.set()
        self._wake()
        for watch in self._watches:
            watch.stop()
        for thread in self._threads:
            thread.join(1)

    @property
    def is_scanned(self) -> bool:
        return len(self._first_seen) == len(self._watches)

    def folders(self) -> list[Folder]:
        return [watch.describe() for watch in self._watches]

    def examine_soon(self, models: Iterable[Model]) -> None:
        with self._lock:
            self._urgent |= dict.fromkeys(model.name for model in models if model.facts is None)
            if self._urgent:
                self._wake()

    def wait_until_known(self, seconds: float) -> None:
        """For the first scan, and for the headers of a few files. Those of many take too long."""

        def is_known() -> bool:
            unread = len(self._unread())
            return self.is_scanned and (not unread or unread > _FEW or self._is_loading() or self._is_working())

        _wait_until(is_known, seconds)

    def usual_name(self, name: str) -> str:
        """The one in the list, from any that leads to its file through links."""
        relative = PurePosixPath(name)
        if name in self.models or relative.as_posix() != name or relative.is_absolute() or ".." in relative.parts:
            return name
        for usual in (self.links.resolve(watch.path / relative) for watch in self._watches):
            if (model := self.models.get(self.links.name_of(usual) or "")) is not None and model.path == usual:
                return model.name
        return name

    def find(self, name: str) -> Model | None:
        """With its header read. A file that has only just been written gets a moment to show up and settle."""
        if self.usual_name(name) not in self.models:
            asked_at = time.monotonic()
            for watch in self._watches:
                watch.look_again()
            _wait_until(lambda: name in self.models or all(w.scanned_at >= asked_at for w in self._watches), 3)
        name = self.usual_name(name)
        _wait_until(lambda: name not in self._arrivals, SETTLE_SECONDS + 0.5)
        if (model := self.models.get(name)) is not None and (
            model.facts is None or model.facts.problem or model.damage
        ):
            self._examine([model])
        return self.models.get(name)

    def _merge(self) -> None:
        with self._lock:
            scans = {watch: scan for watch in self._watches if (scan := watch.scan) is not None}
            candidates, other_paths = one_name_each(scans)
            self.links.replace(other_paths)
            settled = {name: model.found for name, model in self.models.items() if not model.is_arriving}
            renamed = renames(settled, {name: each[-1][1] for name, each in candidates.items()})
            origins = {name: self.models[old_name] for old_name, name in renamed.items()}
            models = {
                name: self._updated(name, watch, found, tuple(other.path for _, other in hidden), origins.get(name))
                for name, (*hidden, (watch, found)) in candidates.items()
            }
            self._arrivals = {name: arrival for name, arrival in self._arrivals.items() if name in models}
            self.models = dict(sorted(models.items(), key=lambda item: item[0].casefold()))
            self._first_seen = set(scans)
        self._wake()

    def _wake(self) -> None:
        for woken in self._woken.values():
            woken.set()

    def _updated(
        self, name: str, watch: FolderWatch, found: Found, namesakes: tuple[Path, ...], renamed_from: Model | None
    ) -> Model:
        earlier, is_news = self.models.get(name), watch in self._first_seen
        if earlier is not None and (earlier.found, earlier.namesakes) == (found, namesakes):
            return earlier
        earlier_paths = earlier.earlier_paths if earlier else ()
        if renamed_from is not None:
            earlier_paths = (*renamed_from.earlier_paths, renamed_from.path)
            self._arrivals.pop(name, None)
            self._urgent[name] = None
        elif is_news and not found.problem and (earlier is None or earlier.found.version != found.version):
            self._arrivals[name] = Arrival(found)
            self._urgent[name] = None
        return Model(name, watch.path, found, self.known.of(found), name in self._arrivals, namesakes, earlier_paths)

    def _unread(self) -> list[Model]:
        return [model for model in self.models.values() if model.facts is None and not model.found.problem]

    def _run(self, folder: Path, stopped: threading.Event) -> None:
        self.known.load()
        woken, retried_at = self._woken[folder], time.monotonic()
        while not stopped.is_set():
            woken.clear()
            self._settle(folder)
            with self._lock:
                self._urgent = {model.name: None for model in self._unread() if model.name in self._urgent}
                unread = [model for model in self._unread() if model.folder == folder]
                due = [model for model in unread if model.name in self._urgent]
            if time.monotonic() - retried_at >= _RETRY_SECONDS:
                due, retried_at = due + self._unreadable(folder), time.monotonic()
            if not self._is_loading():
                self._examine(due or ([] if self._is_working() else unread))
            if unread or self._arrivals_in(folder):
                stopped.wait(_TICK_SECONDS)
                continue
            if self.is_scanned:
                self.known.save([model.path for model in self.models.values()])
            if not stopped.is_set():
                woken.wait(_RETRY_SECONDS)

    def _unreadable(self, folder: Path) -> list[Model]:
        return [each for each in self.models.values() if each.facts and each.facts.may_pass and each.folder == folder]

    def _arrivals_in(self, folder: Path) -> dict[str, Arrival]:
        with self._lock:
            return {name: arrival for name, arrival in self._arrivals.items() if self.models[name].folder == folder}

    def _settle(self, folder: Path) -> None:
        settled = {name: arrival for name, arrival in self._arrivals_in(folder).items() if arrival.has_settled()}
        if not settled:
            return
        with self._lock:
            models = self.models.copy()
            for name, arrival in settled.items():
                if self._arrivals.get(name) is arrival:
                    facts = models[name].facts
                    facts = None if facts and facts.may_pass else facts
                    models[name] = replace(models[name], facts=facts, is_arriving=False)
                    self._urgent[name] = None
            self.models = models
            self._arrivals = {name: each for name, each in self._arrivals.items() if settled.get(name) is not each}

    def _examine(self, models: Sequence[Model]) -> None:
        """As many as fit in a moment."""
        deadline, learnt = time.monotonic() + _BATCH_SECONDS, []
        for model in models:
            facts = self.known.of(model.found)
            learnt.append(
                (model, facts if facts and not (facts.problem or model.damage) else self.known.learn(model.found))
            )
            if time.monotonic() > deadline:
                break
        with self._lock:
            changed = {
                model.name: replace(now, facts=facts)
                for model, facts in learnt
                if (now := self.models.get(model.name)) is not None and now.found == model.found and now.facts != facts
            }
            if changed:
                self.models = self.models | changed


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
