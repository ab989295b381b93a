"""The text of the dialog that sets staging up."""

from typing import Any

from ...common.units import format_bytes
from ...manager.manager import Manager
from ...manager.settings import STAGING_FOLDER, STAGING_LIMIT
from ...manager.stager import Preview

_NO_DRIVE = "No other fast local drive with room was found. If you have one, give a folder on it."


def staging_form(manager: Manager) -> dict[str, Any]:
    """It begins with the present choice, or else with the best proposal."""
    proposals, settings = manager.stager.proposals(), manager.host.settings()
    folder, limit = settings[STAGING_FOLDER], settings[STAGING_LIMIT]
    if proposals and not folder:
        folder, limit, _ = proposals[0]
    return {
        "folder": folder,
        "limit": limit,
        "proposals": [each.folder for each in proposals],
        "drives": [f"{each.folder} is on {each.drive}." for each in proposals] or [_NO_DRIVE],
    }


def describe_preview(preview: Preview) -> list[str]:
    files = ", ".join(f"{path.name} ({format_bytes(size)})" for path, size in preview.files.items())
    removal = [f"The copies in {preview.replaced.folder.path} are removed."] if preview.replaced else []
    return [
        *removal,
        f"Copied now: {files}." if files else "Nothing is copied now.",
        f"Any file from a slow drive is copied when it is next read, up to {format_bytes(preview.limit_bytes)} in all. "
        "The originals stay. Nothing is written until you agree.",
    ]
