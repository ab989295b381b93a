"""What `warmload doctor` prints, and its exit status."""

import _thread
import getpass
import json
import signal
import threading

import pytest
import torch
from support.files import weights, write
from support.gpu import DEVICE

from warmload.check import loads, machine
from warmload.cli import doctor, main
from warmload.system import speed


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    (models := tmp_path / "private").mkdir()
    write(models / "by ann.lee.safetensors", weights(count=1))
    monkeypatch.setattr(getpass, "getuser", lambda: "ann.lee")
    return ["doctor", "--device", "cpu", "--models", str(models), "--state", str(tmp_path)]


def test_the_json_has_the_released_keys_the_checks_and_nothing_personal(arguments, tmp_path, capsys, monkeypatch):
    def fail(*args):
        raise RuntimeError(f"cannot open '{tmp_path / 'private' / 'a.dll'}'")

    monkeypatch.setattr(loads.PlainWriter, "write", fail)
    before = sorted(tmp_path.rglob("*"))
    assert main([*arguments, "--json"]) == 0
    output = capsys.readouterr()
    answer = json.loads(output.out)
    assert answer.keys() == {"facts", "disk", "upload", "report", "checks", "loads"}
    assert answer["facts"].keys() >= {"RAM", "Automatic RAM budget now", "Disk", "Upload", "Physical RAM", "Model"}
    assert {check["outcome"] for check in answer["checks"]} == {"pass", "fail", "skipped"}
    assert "| Plain-copy fallback | fail | RuntimeError (cannot open '(path)') |" in answer["report"]
    assert "| Warm, Warmload | 5 MB |" in answer["report"]
    assert [word for word in ("ann.lee", "private", tmp_path.name) if word in output.out] == []
    assert (output.err, sorted(tmp_path.rglob("*"))) == ("", before)


def test_strict_turns_a_failure_into_the_exit_status(arguments, capsys, monkeypatch):
    assert main([*arguments, "--strict"]) == 0
    monkeypatch.setattr(loads.PlainWriter, "write", lambda writer, writes: None)
    assert main([*arguments, "--strict"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "have failed: Plain-copy fallback" in line


def test_a_disk_that_cannot_be_read_always_gives_status_1(arguments, capsys, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(speed, "read_at", fail)
    assert main(arguments) == 1
    assert "| Disk | fail | by (user).safetensors could not be read" in capsys.readouterr().out


def test_ctrl_c_ends_it_quietly(arguments, capsys, reads):
    def interrupt_once(name):
        if is_first.acquire(blocking=False):
            _thread.interrupt_main()

    is_first, reads.before = threading.Lock(), interrupt_once
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    status = main(arguments)
    signal.signal(signal.SIGINT, previous)
    assert status == 130
    assert tuple(capsys.readouterr()) == ("", "")


def test_without_models_it_says_what_to_pass(tmp_path, capsys):
    assert main(["doctor", "--device", "cpu", "--models", str(tmp_path), "--state", str(tmp_path), "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert (answer["disk"], answer["upload"], "--models" in answer["report"]) == (None, None, True)
    assert {check["outcome"] for check in answer["checks"]} == {"skipped"}


def test_without_models_it_still_checks_the_gpu(tmp_path, gpu, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "usable_device", lambda name: DEVICE)
    monkeypatch.setattr(machine, "_UPLOAD_BYTES", 2**24)
    assert main(["doctor", "--models", str(tmp_path), "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert "self-check passed" in answer["report"]
    assert answer["upload"].keys() == {"Warmload", "plain copy", "plain copy from pinned RAM"}
    assert gpu.uploaded > 3 * 4 * 2**24


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA or ROCm GPU")
def test_on_a_real_gpu(tmp_path, capsys):
    write(tmp_path / "a.safetensors", weights())
    assert main(["doctor", "--models", str(tmp_path), "--json", "--strict"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert torch.cuda.get_device_name() in answer["report"]
    assert "| RAM cache, page-locked, with a cast | pass |" in answer["report"]
