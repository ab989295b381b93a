"""The bug report, and `warmload doctor`."""

import getpass
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from support.files import weights, write
from support.standalone import standalone

from warmload import CheckpointError
from warmload.cli import main
from warmload.manager.report import anonymous, markdown, report_of
from warmload.timing.recorder import Recorder
from warmload.timing.verdicts import Verdict


@pytest.fixture
def web_ui(tmp_path, monkeypatch):
    """A web UI's folder, after one good load and one bad."""
    (models := tmp_path / "ann.lee" / "models" / "Stable-diffusion" / "private").mkdir(parents=True)
    write(models / "a|b by Ann.Lee.safetensors", weights(count=1))
    monkeypatch.setattr(getpass, "getuser", lambda: "ann.lee")
    with standalone(models.parent, state=tmp_path / "ann.lee" / "warmload-state") as host:
        host.switch("private/a|b by Ann.Lee.safetensors")
        with suppress(ValueError), host.service.log.recording("private/c.safetensors"):
            raise ValueError("cannot encode 'a portrait of my neighbour'")
        with suppress(CheckpointError), host.service.log.recording("private/d.safetensors"):
            raise CheckpointError(f"private/d.safetensors is not in {models}")
        report = report_of(host.manager)
    return tmp_path / "ann.lee", report


def check(report, folder):
    assert r"### a\|b by (user).safetensors: from disk in" in report
    assert "| Read weights from disk |" in report
    assert "- ValueError\n" in report
    assert f"torch {torch.__version__}" in report
    assert [
        word for word in ("ann.lee", "private", "neighbour", folder.parent.name.lower()) if word in report.lower()
    ] == []


def test_the_report_has_the_loads_and_nothing_personal(web_ui):
    check(web_ui[1], web_ui[0])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"in 'C:\Users\Ann Lee\sd\a.yaml' now", "in '(path)' now"),
        (r"'C:\Users\O'Brien\acme\a.yaml' failed", "'(path)' failed"),
        (r"see \\nas\ann\a", "see (path)"),
        ("at ~/sd/a and more", "at (path)"),
        ("from https://ann:secret@example.org/a?token=1", "from (path)"),
        ("with hf_abcdefghijkl.", "with (token)."),
        ("150 MB/s, X/Y/Z, models/Lora, cuda:0", "150 MB/s, X/Y/Z, models/Lora, cuda:0"),
    ],
)
def test_paths_and_credentials_are_left_out(text, expected):
    assert anonymous(text) == expected


def test_doctor_finds_the_web_ui_around_it(web_ui, monkeypatch, capsys):
    (extension := web_ui[0] / "extensions" / "sd-webui-warmload").mkdir(parents=True)
    monkeypatch.chdir(extension)
    capsys.readouterr()
    assert main(["doctor", "--device", "cpu"]) == 0
    check(report := capsys.readouterr().out, web_ui[0])
    assert "/s in one stream" in report
    assert "no GPU is in use" in report


def test_the_report_gives_the_tabs_own_advice(tmp_path, monkeypatch):
    write(tmp_path / "a.safetensors", weights(count=1))
    with standalone(tmp_path) as host:
        host.switch("a.safetensors")
        verdict = replace(host.manager.advisor.on_load(host.service.log.reports[0])[0], finding="As in the tab.")
        monkeypatch.setattr(host.manager.advisor, "on_load", lambda report: [verdict])
        assert "- As in the tab." in report_of(host.manager)


def test_advice_names_no_folder_of_a_linked_model():
    load = Recorder("linked/a.safetensors").finish()
    verdict = Verdict("fp32", "It is large.", "Switch to private/a-fp16.safetensors.", subject="private/a.safetensors")
    assert "Switch to a-fp16.safetensors." in markdown({}, [load], judge=lambda report: [verdict])
