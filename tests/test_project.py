"""The rules of the layout, and of what is published."""

import ast
import configparser
import importlib.util
import os
import re
import runpy
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
from support.host import ROOT

PACKAGE = ROOT / "lib" / "warmload"
LAYERS = [
    *("common", "system", "formats", "hub", "timing", "transfer", "convert", "store", "loader", "api", "__init__"),
    *("check", "manager", "ui", "hosts", "cli", "__main__"),
]


def imports_of(path):
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def folder_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_only_the_entry_points_lie_at_the_top():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py", "api.py"}
    assert set(map(folder_of, PACKAGE.rglob("*.py"))) == {*LAYERS}


def test_each_folder_imports_only_from_those_above_it():
    upwards = [
        (path.name, name)
        for path in PACKAGE.rglob("*.py")
        for name in imports_of(path)
        if (parts := name.split("."))[0] == "warmload" and parts[1] in LAYERS[LAYERS.index(folder_of(path)) + 1 :]
    ]
    assert upwards == []


@pytest.mark.parametrize(
    ("imported", "allowed"),
    [
        (("modules.", "modules_forge.", "backend.", "ldm_patched.", "launch."), {"hosts"}),
        (("gradio.", "fastapi.", "starlette."), {"hosts", "ui"}),
    ],
)
def test_who_imports_a_web_ui(imported, allowed):
    importers = (path for path in PACKAGE.rglob("*.py") if any(f"{n}.".startswith(imported) for n in imports_of(path)))
    assert set(map(folder_of, importers)) == allowed


def test_no_class_name_is_used_twice():
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes())))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_library_imports_without_gradio_or_a_web_ui():
    code = "import sys; sys.modules.update(gradio=None, fastapi=None, modules=None); import warmload.cli"
    assert subprocess.call([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT / "lib")}) == 0


@pytest.mark.parametrize(("has_watchdog", "commands"), [(True, []), (False, ["install --no-deps watchdog"])])
def test_install_adds_only_what_is_missing(monkeypatch, has_watchdog, commands):
    ran = []
    monkeypatch.setitem(sys.modules, "launch", SimpleNamespace(run_pip=lambda command, purpose: ran.append(command)))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: has_watchdog or None)
    runpy.run_path(str(ROOT / "install.py"))
    assert ran == commands


def test_the_wheel_gets_every_file_that_is_not_code():
    (listed,) = re.findall(r"^warmload = (\[.*?\])", (ROOT / "pyproject.toml").read_text("utf-8"), re.M | re.S)
    packed = {path for pattern in ast.literal_eval(listed) for path in PACKAGE.glob(pattern)}
    files = {path for path in PACKAGE.rglob("[!.]*") if path.is_file() and "__pycache__" not in path.parts}
    assert packed == {path for path in files if path.suffix != ".py"}
    assert PACKAGE / "py.typed" in packed


def test_the_web_uis_can_read_the_metadata_in_any_locale():
    metadata = configparser.ConfigParser()
    metadata.read(ROOT / "metadata.ini", encoding="ascii")
    assert metadata.get("Extension", "Name") == "sd-webui-warmload"
