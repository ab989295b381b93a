"""Keeping the list of one folder current. Each has a thread, so that a stalled mount holds up no other."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...convert.output import remove_leftovers
from ...system.drives import real_path, storage_of
from .events import Events
from .folder import Accepts, Scan, scan_folder

POLL_SECONDS = 3.0
_QUIET_SECONDS = 0.2  # Between scans, since a download sends events without pause.
_REST_FOR_EACH_SECOND_OF_SCANNING = 5
_STALLED_SECONDS = 20
_MOST_SCANS_AT_ONCE = 3


@dataclass(frozen=True)
class Folder:
    """A models folder as the tab shows it."""

    path: Path
    storage: str
    method: str
    models: int
    problems: dict[str, str]  # By subfolder. The folder itself is "".


class FolderWatch:
    """The thread that scans one folder again after each event, or every few seconds."""

    def __init__(
        self, path: Path, accepts: Accepts, on_change: Callable[[], None], may_poll: Callable[[], bool]
    ) -> None:
        self.path = path
        self.scan: Scan | None = None
        self.scanned_at = 0.0  # When the latest finished scan began.
        self._accepts = accepts
        self._on_change = on_change
        self._may_poll = may_poll
        self._storage = ""
        self._why_polled: str | None = None
        self._busy_since: float | None = None
        self._hinted = threading.Event()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """After a stop too. The last scan holds until the next has ended."""
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(self._stopped,), name="warmload-watch", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._hinted.set()
        if self._thread is not None:
            self._thread.join(1)

    def look_again(self) -> None:
        self._hinted.set()

    def describe(self) -> Folder:
        scan, busy_since = self.scan, self._busy_since
        problems = dict(scan.problems) if scan else {}
        if busy_since is not None and time.monotonic() - busy_since > _STALLED_SECONDS:
            problems[""] = "It is very slow to answer. Its drive or server may be gone."
        method = f"checked every few seconds, because {self._why_polled}" if self._why_polled else "watched for changes"
        return Folder(
            self.path, self._storage, method if scan else "being read", len(scan.files) if scan else 0, problems
        )

    def _run(self, stopped: threading.Event) -> None:
        events = Events(self._accepts, self._hinted.set)
        while not stopped.is_set():
            self._hinted.clear()
            began = self._busy_since = time.monotonic()
            scan = self._look()
            self.scan, earlier, self._busy_since = scan, self.scan, None
            if scan != earlier:
                self._on_change()
            self.scanned_at = began
            rest = (time.monotonic() - began) * _REST_FOR_EACH_SECOND_OF_SCANNING
            if earlier is not None and scan.inode != earlier.inode:
                events.stop()  # The watches have stayed with the folder that had this name before.
            self._listen(events, scan)
            if not stopped.wait(max(_QUIET_SECONDS, min(rest, POLL_SECONDS))):
                self._wait_for_reason(scan, max(POLL_SECONDS, rest))
        events.stop()

    def _look(self) -> Scan:
        if (earlier := self.scan) is None:
            scan = scan_folder(self.path, self._accepts)
            remove_leftovers(scan.unfinished_conversions)
            return scan
        scan = self._scan_until_steady(earlier)
        # What a lost mount leaves is an empty folder on another device.
        if earlier.files and not scan.files and not scan.problems and scan.device != earlier.device:
            scan.problems[""] = "Its drive is no longer mounted."
        if "" in scan.problems:
            scan.device = earlier.device
        for prefix, problem in scan.problems.items():
            for name, found in earlier.files.items():
                if name.startswith(prefix) and name not in scan.files:
                    why = f"The folder of {found.path.name} is unavailable. {problem}"
                    scan.files[name] = found._replace(problem=why, is_unfinished=False, shards=())
        return scan

    def _scan_until_steady(self, scan: Scan) -> Scan:
        """A scan may see a file that is being moved in both places or in neither, and that would not be a rename."""
        for _ in range(_MOST_SCANS_AT_ONCE):
            names, scan = scan.files.keys(), scan_folder(self.path, self._accepts)
            if scan.files.keys() == names or "" in scan.problems:
                break
        return scan

    def _listen(self, events: Events, scan: Scan) -> None:
        if "" in scan.problems:
            events.stop()
            self._why_polled = "it is unavailable"
            return
        folders = dict.fromkeys(scan.folders_of_linked_files, False) | dict.fromkeys(scan.linked_folders, True)
        if self.path.is_dir():
            folders[real_path(self.path)] = True
        storages = {folder: storage_of(Path(folder)) for folder in folders}
        silent = [storage.words for storage in storages.values() if not storage.sends_events]
        self._storage = storage_of(self.path).words
        self._why_polled = f"{silent[0]} sends no events" if silent else None
        if scan.problems or any(found.problem for found in scan.files.values()):
            self._why_polled = self._why_polled or "a part of it is unavailable"
        try:
            if events.listen_to({folder: deep for folder, deep in folders.items() if storages[folder].sends_events}):
                self._hinted.set()  # Something may have changed before the watches were there.
        except OSError as error:
            self._why_polled = f"it cannot be watched ({error.strerror or error})"

    def _wait_for_reason(self, scan: Scan, seconds: float) -> None:
        while not self._hinted.wait(seconds):
            if self._may_poll() and (self._why_polled or self._identity() != (scan.device, scan.inode)):
                return

    def _identity(self) -> tuple[int, int] | None:
        """An unplugged drive sends no event, nor does a folder that is swapped. The system answers this from memory."""
        self._busy_since = time.monotonic()
        try:
            status = self.path.stat()
            return status.st_dev, status.st_ino
        except OSError:
            return None
        finally:
            self._busy_since = None
