"""Telling a renamed file from a new one."""

from collections.abc import Mapping

from .folder import Found


def renames(before: Mapping[str, Found], after: Mapping[str, Found]) -> dict[str, str]:
    """The new names by the old. A file may have taken the name of another."""
    left = {found.key: name for name, found in before.items() if name not in after or after[name].key != found.key}
    come = ((name, found) for name, found in after.items() if name not in before or before[name].key != found.key)
    return {left[found.key]: name for name, found in come if found.size and found.key in left} if left else {}
