"""Files of one size and date, and platforms that say little else about them."""

import itertools
import os
import time
from pathlib import Path

from warmload.system import identity

DATE_NS = 1_700_000_000 * 10**9


def give_one_date(*folders):
    for path in (path for folder in folders for path in folder.rglob("*")):
        os.utime(path, ns=(DATE_NS, DATE_NS))


def swap(first, second):
    """Renaming a folder changes nothing about its files."""
    first.rename(aside := first.with_name("aside"))
    second.rename(first)
    aside.rename(second)


def overwrite_keeping_date(path, content):
    status = path.stat()
    assert len(content) == status.st_size
    time.sleep(0.02)  # Longer than a tick of the file system's clock.
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def share_times(monkeypatch, born_ns=1, changed_ns=2):
    """As files do that were made within one tick of the clock."""
    monkeypatch.setattr(identity, "_birth_and_change", lambda path, status: (born_ns, changed_ns))


def renumber(monkeypatch, *fields, step=1):
    """These fields of a file's status are new, and unless the step is 0 they are so at each lookup."""
    stat, numbers = Path.stat, itertools.count(1, step)

    class Status:
        def __init__(self, status):
            vars(self).update({name: getattr(status, name) for name in dir(status) if name.startswith("st_")})
            vars(self).update(dict.fromkeys(fields, next(numbers)))

    monkeypatch.setattr(Path, "stat", lambda path, **options: Status(stat(path, **options)))


def as_bare_mount(monkeypatch):
    """As sshfs or rclone: no lasting inode, no birth time, and the date in place of the change time."""
    monkeypatch.setattr(identity, "keeps_inodes", lambda real: False)
    monkeypatch.setattr(identity, "_birth_and_change", lambda path, status: (0, status.st_mtime_ns))
