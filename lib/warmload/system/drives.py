"""What kind of storage holds a path: what the system says, corrected by how it behaves."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

HARD_DISK = "hard disk"
SSD = "SSD"
NETWORK = "network"
WSL = "WSL"
UNKNOWN = ""

_FASTEST_HARD_DISK = 320e6
_SLOWEST_HARD_DISK = 40e6
_NETWORK_TYPES = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "ceph", "lustre", "glusterfs", "wekafs"}
_NETWORK_FUSE_TYPES = {"sshfs", "rclone", "s3fs", "gcsfuse", "juicefs", "mfs", "moosefs", "drive", "glusterfs"}
_SHARED_FOLDER_TYPES = {"9p", "virtiofs", "vboxsf", "drvfs", "prl_fs"}
_TYPES_WITHOUT_INODES = {"vfat", "msdos", "exfat", "fuseblk"}  # Their drivers make the numbers up.


@dataclass(frozen=True)
class Storage:
    """The kind of drive or mount that holds a path, and the words for it in a message."""

    kind: str
    words: str  # They never hold a path or a server's name.
    sends_events: bool = True  # Whether a watcher hears of every change.

    def as_measured(self, speed: float, *, gains_from_overlap: bool) -> "Storage":
        """Its kind as its speed shows it. Virtual drives misreport their kind, and most FUSE mounts have none."""
        if self.kind == HARD_DISK and speed > _FASTEST_HARD_DISK:
            return Storage(UNKNOWN, "a local drive")
        if self.kind != UNKNOWN:
            return self
        if gains_from_overlap and not self.sends_events:
            return Storage(NETWORK, f"{self.words} that behaves like a network volume")
        if not gains_from_overlap and _SLOWEST_HARD_DISK <= speed <= _FASTEST_HARD_DISK:
            return Storage(HARD_DISK, f"{self.words} that behaves like a hard disk")
        return self


def real_path(path: Path | str) -> str:
    """Where a path's links lead, if the system can say."""
    try:
        return os.path.realpath(path)
    except OSError:  # On Windows, for some RAM disks, network drives and long paths, which can still be read.
        return os.path.abspath(path)


def storage_of(path: Path) -> Storage:
    real = real_path(path)
    if sys.platform == "win32":
        from .windows import has_seek_penalty, is_remote

        real = _short_form(real)
        if real.lower().startswith(("\\\\wsl$\\", "\\\\wsl.localhost\\")):
            return Storage(WSL, "a WSL folder read from Windows", sends_events=False)
        if is_remote(real):
            return Storage(NETWORK, "a network share", sends_events=False)
        return _local(has_seek_penalty(real))
    return _by_file_system(*_mount_of(real)) or _local(_is_rotational(real))


def keeps_inodes(real: str) -> bool:
    """Whether a file below this real path has the same inode number at each lookup, and after a remount."""
    if sys.platform == "win32":
        from .windows import is_remote

        return not is_remote(_short_form(real))
    file_system, options = _mount_of(real)
    return file_system not in _TYPES_WITHOUT_INODES and _by_file_system(file_system, options) is None


def can_write_in(folder: Path) -> bool:
    """It writes nothing."""
    if sys.platform == "win32":
        from .windows import may_add_file

        return may_add_file(str(folder))
    return os.access(folder, os.W_OK)


def _short_form(real: str) -> str:
    """Of a share's path on Windows."""
    return real.replace("\\\\?\\UNC\\", "\\\\", 1)


def _mount_of(real: str) -> tuple[str, str]:
    """The type and options of the innermost mount around a path. Of two on one folder, the later counts."""
    innermost, found = "", ("", "")
    for folder, file_system, options in mounts():
        if f"{real}/".startswith(f"{folder.rstrip('/')}/") and len(folder) >= len(innermost):
            innermost, found = folder, (file_system, options)
    return found


def _by_file_system(file_system: str, options: str) -> Storage | None:
    if file_system == "drvfs" or "aname=drvfs" in options:
        return Storage(WSL, "a Windows drive read through WSL", sends_events=False)
    if file_system in _NETWORK_TYPES or file_system.removeprefix("fuse.") in _NETWORK_FUSE_TYPES:
        return Storage(NETWORK, f"a network mount ({file_system.removeprefix('fuse.')})", sends_events=False)
    if file_system in _SHARED_FOLDER_TYPES:
        return Storage(UNKNOWN, f"a virtual machine's shared folder ({file_system})", sends_events=False)
    if file_system == "fuse" or file_system.startswith(("fuse.", "macfuse")):
        return Storage(UNKNOWN, "a FUSE mount", sends_events=False)
    return None


def _local(seeks: bool | None) -> Storage:
    if seeks is None:
        return Storage(UNKNOWN, "a local drive")
    return Storage(HARD_DISK, "a hard disk") if seeks else Storage(SSD, "an SSD")


def mounts() -> list[tuple[str, str, str]]:
    """Each one's folder, type and options."""
    with suppress(OSError):
        if sys.platform != "linux":
            return [(mount.mountpoint, mount.fstype, mount.opts) for mount in psutil.disk_partitions(all=True)]
        # The hosts' psutil asks each mount for its limits, and hangs on one that is lost.
        return parse_mounts(os.fsdecode(Path("/proc/self/mounts").read_bytes()))
    return []


def parse_mounts(table: str) -> list[tuple[str, str, str]]:
    rows = (line.split(" ") for line in table.split("\n") if line)  # Other line breaks in a name are not escaped.
    return [(_unescaped(folder), file_system, options) for _, folder, file_system, options, *_ in rows]


def _unescaped(folder: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), folder)


def _is_rotational(path: str) -> bool | None:
    if sys.platform == "linux":
        with suppress(OSError):
            number = os.stat(path).st_dev
            device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
            disk = device.parent if (device / "partition").exists() else device
            if not disk.name.startswith(("vd", "xvd", "loop")):  # Their flags say nothing of what lies behind.
                return (disk / "queue/rotational").read_text().strip() == "1"
    return None
