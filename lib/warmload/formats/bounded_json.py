"""Parsing JSON from a stranger's file, in bounded time and memory."""

import json
from itertools import accumulate
from typing import Any

MAX_NESTING = 32  # A header needs 3.
MAX_VALUES = 2_000_000  # Each takes up to a hundred bytes of RAM, and three of the file.
MAX_DIGITS = 400  # Older Pythons take quadratic time over a number.

_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"0" * 9)
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # Signed: in by one, or out by one.
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class BeyondLimitsError(Exception):
    """JSON is too large or too deep to parse. The text says which limit, to follow "it"."""


def parse_json(text: bytes, **options: Any) -> Any:
    """Raises ValueError for what is not JSON in UTF-8."""
    _require_within_limits(text)
    return json.loads(text.decode("utf-8"), **options)


def _require_within_limits(text: bytes) -> None:
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    too_many = BeyondLimitsError(f"has more than {MAX_VALUES:,} values")
    if unescaped.count(b'"') > 2 * MAX_VALUES:
        raise too_many
    syntax = b"".join(unescaped.split(b'"')[::2]).translate(_DIGITS_ALIKE, b" \t\r\n")
    if len(syntax) > MAX_VALUES and sum(map(syntax.count, b",[{")) > MAX_VALUES:
        raise too_many
    if b"0" * MAX_DIGITS in syntax:
        raise BeyondLimitsError(f"has a number of {MAX_DIGITS} digits or more")
    brackets = syntax.translate(_BRACKETS_AS_STEPS, _NOT_BRACKETS)[: 2 * MAX_VALUES]
    if max(accumulate(memoryview(brackets).cast("b")), default=0) > MAX_NESTING:
        raise BeyondLimitsError(f"is nested more than {MAX_NESTING} deep")
