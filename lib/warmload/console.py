"""Printing users' text safely."""

import sys


def printable(text: str) -> str:
    """File names and metadata may hold line breaks and a terminal's control codes."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def say(message: str) -> None:
    """One console line, even where the console's encoding lacks a file name's letters."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(f"Warmload: {printable(message)}".encode(encoding, "backslashreplace").decode(encoding), flush=True)
