"""Printing users' text safely."""

import sys
from typing import TextIO


def printable(text: str) -> str:
    """File names and metadata may hold line breaks and a terminal's control codes."""
    return "".join(character if character.isprintable() else " " for character in text)


def say(message: str, stream: TextIO | None = None) -> None:
    """One console line, even where the console's encoding lacks a file name's characters."""
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    print(
        f"Warmload: {printable(message)}".encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True
    )
