"""What systems, NAS boxes and sync tools leave in a folder, often under a model's own name."""

import re

_CLUTTER = re.compile(
    r"""\._.* | __MACOSX | \.AppleDouble | \.Spotlight-V100 | \.fseventsd | \.TemporaryItems | \.DocumentRevisions-V100
    | \$RECYCLE\.BIN | RECYCLER | System\ Volume\ Information | lost\+found | \.Trash(es|-\d+)? | Network\ Trash\ Folder
    | @eaDir | [#@.]recycle | [#.~]snapshot | \.snapshots | \.zfs | @Recently-Snapshot | \.@__thumb | \.@upload_cache
    | \.stversions | \.stfolder | \.syncthing\..* | ~syncthing~.* | \.sync | \.SynologyWorkingDirectory
    | \.dropbox\.cache | \.tmp\.drive(down|up)load""",
    re.VERBOSE | re.IGNORECASE,
)


def is_clutter(name: str) -> bool:
    """Of one file or folder."""
    return _CLUTTER.fullmatch(name) is not None
