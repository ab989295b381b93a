"""Paths, sizes and precisions as people type them, and names as they are written."""

import sys

import pytest
import torch
from support.files import weights, write

from warmload import CheckpointError, load_file
from warmload.common.console import logger
from warmload.common.errors import quoted
from warmload.common.typed import parse_gigabytes

NAME = "my\u3000model\u200d.safetensors"


@pytest.mark.parametrize("typed", ["~/{name}", '"{path}"', " '{path}'\n", "\u202a{path}", "{uri}", "${{HOME}}/{name}"])
def test_a_path(tmp_path, monkeypatch, typed):
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path))
    path = write(tmp_path / NAME, weights(count=1, shape=(2, 2)))
    assert len(load_file(typed.format(name=NAME, path=path, uri=path.as_uri()))) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows drops a trailing space")
def test_a_name_that_only_looks_pasted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "'a.safetensors ", weights(count=1, shape=(2, 2)))
    assert len(load_file("'a.safetensors ")) == 1


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [
        *[(each, 12 * 10**9) for each in ("12", " 12GB ", "12 g", "\uff11\uff12\u3000GB", "12000 MB", "0,012 TB")],
        ("1,5", 15 * 10**8),
        ("2 GiB", 2 << 30),
        *[(each, None) for each in ("", "-1", "inf", "nan", "12 apples", "1.2.3", "9" * 400)],
    ],
)
def test_a_size(typed, nbytes):
    assert parse_gigabytes(typed, "It") == nbytes


def test_a_comma_that_may_mean_thousands_is_named():
    with pytest.raises(ValueError, match="thousands or decimals"):
        parse_gigabytes("1,500 MB", "It")


@pytest.mark.parametrize("typed", ["FP16", " Float16 ", "torch.float16", "F16", "half"])
def test_a_precision(tmp_path, typed):
    path = write(tmp_path / "a.safetensors", weights(count=1, shape=(2, 2), dtype=torch.float32))
    assert {tensor.dtype for tensor in load_file(path, dtype=typed).values()} == {torch.float16}


def test_a_name_is_printed_as_it_is_written(tmp_path, capsys):
    with pytest.raises(CheckpointError) as error:
        load_file(tmp_path / NAME)
    logger.warning("%s\x1b[2J\u202e\n", error.value)
    assert capsys.readouterr().out == f"Warmload: {error.value} [2J  \n"
    assert NAME in str(error.value)
    assert quoted(NAME) == f"'{NAME}'"
