"""What outlives a restart."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support.files import noise, write
from support.standalone import join_our_threads

from warmload.cli.options import state_folder_for
from warmload.formats.damage import KnownDamage
from warmload.manager.add_ons.usage import Usage
from warmload.manager.catalog.facts import Facts, KnownFacts
from warmload.manager.catalog.folder import Found
from warmload.manager.pins import Pins
from warmload.timing import history
from warmload.timing.history import KEPT_LOADS, History
from warmload.timing.log import LoadLog
from warmload.timing.recorder import Recorder
from warmload.timing.report import HASH, READ

# Never edit these: every later release must open them.
FORMAT_1 = Path(__file__).parents[1] / "support" / "stored" / "1"


def log_in(folder):
    (log := LoadLog()).keep_in(History(folder))
    return log


def test_format_1_of_the_add_ons_use_opens_whole(tmp_path):
    usage = Usage(shutil.copytree(FORMAT_1, tmp_path / "state"))
    (add_on,) = usage.usual_with("xl/模型.safetensors")
    use = usage.of(add_on)
    assert (add_on.path.name, use.role, use.reads, use.speed, use.family) == (
        "style.safetensors",
        "lora",
        2.5,
        139e6,
        "SDXL",
    )


def test_format_1_opens_whole(tmp_path):
    state = shutil.copytree(FORMAT_1, tmp_path / "state")
    assert Pins(state).names == ("a.safetensors", "xl/模型.safetensors")
    failed, loaded = log_in(state).reports
    assert (failed.error, loaded.checkpoint, loaded.seconds_of(READ)) == (
        "b.safetensors is empty.",
        "a.safetensors",
        14.2,
    )
    assert (loaded.evidence.storage, loaded.phases[1].parts[0].name, loaded.notes) == (
        "a hard disk",
        "Read",
        ("A note.",),
    )


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_remembered_headers_of_each_format_open_and_older_answers_are_renewed(tmp_path, monkeypatch, version):
    shutil.copy(FORMAT_1.with_name(version) / "headers.json", tmp_path)
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.safetensors", {"net.head.modulation": noise(2), "net.patch_embedding.bias": noise(2)})
    found = Found(Path("a.safetensors"), 2132630030, 1766670000000000000, mark="249c6ab424061d383a6694778ecae4c6")
    (known := KnownFacts(tmp_path)).load()
    assert (known.file.problem, known.largest_file()) == (None, found.path)
    assert known.of(found) is None
    with monkeypatch.context() as patch:
        patch.setattr("warmload.manager.catalog.facts.EDITION", 1)  # That of the newest sample.
        assert known.of(found) == (Facts("SD 1.x", "fp16", 2132470614) if version == "3" else None)

    known.learn(found)
    known.save([found.path])
    (known := KnownFacts(tmp_path)).load()
    assert known.of(found) == Facts("Wan (bare diffusion model)", "fp16", 8)
    assert known.of(found._replace(mark="another")) is None


def test_the_history_comes_back_as_it_was_with_later_amendments(tmp_path):
    log = log_in(tmp_path)
    with log.recording("a\udcff.safetensors") as recorder:
        recorder.mark("Read", 5, kind=READ)
    log.amend(recorder.started_at, lambda report: report.followed_by("Wait", 1.0, 0, HASH))
    join_our_threads()
    assert log_in(tmp_path).reports == log.reports
    assert log.reports[0].seconds_of(HASH) == 1


def test_the_history_is_bounded(tmp_path):
    log, report = log_in(tmp_path), Recorder("a").finish()
    for index in range(KEPT_LOADS + 20):
        log.add(replace(report, started_at=float(index), error=f"{index} " + "x" * 20_000))
    join_our_threads()
    assert [each.started_at for each in log_in(tmp_path).reports] == list(range(KEPT_LOADS + 19, 19, -1))
    assert (tmp_path / "history.json").stat().st_size < 500_000


def test_saving_a_load_does_not_parse_our_earlier_ones_again_but_keeps_another_hosts(tmp_path, monkeypatch):
    ours, theirs = log_in(tmp_path), log_in(tmp_path)

    def add(log, name):
        log.add(Recorder(name).finish())
        join_our_threads()

    with monkeypatch.context() as patched:
        patched.setattr(history, "_report", None)
        add(ours, "a")
        add(ours, "b")
    add(theirs, "c")
    add(ours, "d")
    assert [report.checkpoint for report in log_in(tmp_path).reports] == list("dcba")


def test_two_hosts_share_a_folder_without_losing_each_others_entries(tmp_path):
    hosts = [(log_in(tmp_path), Pins(tmp_path)) for _ in range(2)]
    for name, (log, pins) in zip("ab", hosts, strict=True):
        log.add(Recorder(name).finish())
        pins.change(add=[name])
    join_our_threads()
    assert {report.checkpoint for report in log_in(tmp_path).reports} == set(Pins(tmp_path).names) == {"a", "b"}


@pytest.mark.parametrize(
    "damage", [("{", ""), ('"data"', '"date"'), ("14.2", '"long"'), ("14.2", "NaN"), ("1,", "null,")]
)
def test_a_damaged_history_is_set_aside(tmp_path, damage):
    (tmp_path / "history.json").write_text(text := (FORMAT_1 / "history.json").read_text().replace(*damage, 1))
    log = log_in(tmp_path)
    (aside,) = tmp_path.glob("history.json.damaged-*")
    assert (log.reports, aside.read_text()) == ((), text)
    assert aside.name in log.history.file.problem


def test_a_newer_versions_file_is_left_alone(tmp_path):
    (tmp_path / "pins.json").write_text(text := json.dumps({"version": 2, "data": {"a": "soon"}}))
    (pins := Pins(tmp_path)).change(add=["b"])
    assert (pins.names, (tmp_path / "pins.json").read_text()) == (("b",), text)
    assert "newer Warmload" in pins.file.problem


def test_a_folder_that_cannot_be_written_costs_only_the_remembering(tmp_path):
    (tmp_path / "file").touch()
    (pins := Pins(tmp_path / "file" / "state")).change(add=["a"])
    assert pins.names == ("a",)
    assert "cannot be saved" in pins.file.problem


def test_models_on_a_drive_that_cannot_resolve_paths_have_a_state_folder(tmp_path, monkeypatch):
    def refuse(path, **options):
        raise OSError("[WinError 1005] The volume does not contain a recognized file system")

    usual = state_folder_for(models := tmp_path.resolve())
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "realpath", refuse)
        assert state_folder_for(models) == usual


def test_format_1_of_the_damaged_files_opens(tmp_path):
    (known := KnownDamage()).keep_in(shutil.copytree(FORMAT_1, tmp_path / "state"))
    damage = known.of(Path("a.safetensors"), 2132630030, 1766670000000000000)
    assert (damage.zeros_at, damage.message.startswith("a.safetensors has 13 MB")) == (8388608, True)
