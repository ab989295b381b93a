"""Checking that a host's functions are the ones that an adapter was written for."""

import ast
import importlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

PRESENT = None  # In place of arguments: the module has the name, wherever it is defined.

# By module, each function or Class.method with its arguments. A final "..." allows more.
Seams = Mapping[str, Mapping[str, str | None]]


def first_difference(seams: Seams) -> str | None:
    for module_name, functions in seams.items():
        short_name = module_name.removeprefix("modules.")
        try:
            defined = definitions(module_name)
        except (ImportError, OSError, SyntaxError):
            return f"it has no {short_name}.py"
        for name, arguments in functions.items():
            if name not in (vars(importlib.import_module(module_name)) if arguments is PRESENT else defined):
                return f"{short_name}.{name} is missing"
            if arguments is not PRESENT and not _takes(defined[name], arguments):
                return f"{short_name}.{name} takes other arguments"
    return None


def definitions(module_name: str) -> dict[str, ast.FunctionDef]:
    """Read from the host's source, since other extensions may already have wrapped the functions."""
    return _definitions_in(Path(importlib.import_module(module_name).__file__ or "").read_bytes())


def forget_sources() -> None:
    """At the end of a start, in which some modules are asked about many times."""
    _definitions_in.cache_clear()


@cache
def _definitions_in(source: bytes) -> dict[str, ast.FunctionDef]:
    body = ast.parse(source).body
    scopes = [("", body), *((f"{node.name}.", node.body) for node in body if isinstance(node, ast.ClassDef))]
    return {prefix + node.name: node for prefix, nodes in scopes for node in nodes if isinstance(node, ast.FunctionDef)}


def _takes(function: ast.FunctionDef, arguments: str) -> bool:
    found, expected = [argument.arg for argument in function.args.args], arguments.replace(",", " ").split()
    return found[: len(expected) - 1] == expected[:-1] if arguments.endswith("...") else found == expected
