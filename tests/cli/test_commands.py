import json
import socket

import pytest
import torch
from support.files import noise, weights, write
from support.host import checkpoint

from warmload.cli import main
from warmload.cli.benchmark import baselines
from warmload.system.page_cache import CAN_DROP_FROM_PAGE_CACHE


def test_inspect_describes_a_checkpoint(tmp_path, capsys):
    tensors = checkpoint(1, width=1024, without="first_stage_model.") | {"model_ema.a": noise(1000)}
    path = str(write(tmp_path / "a.safetensors", tensors, metadata={"title": "one\x1b[2J\ntwo"}))
    assert main(["inspect", path]) == 0
    text = capsys.readouterr().out
    for expected in ("is a checkpoint (SD 2.x)", "It has no VAE", "2 kB are EMA", "title: one [2J two"):
        assert expected in text

    assert main(["inspect", path, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["tensors"], facts["precision"], facts["missing_parts"]) == (len(tensors), "fp16", ["VAE"])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("lora_unet_a.lora_down.weight", "LoRA"),
        ("model.diffusion_model.a.lora_A.weight", "LoRA"),
        ("decoder.conv_in.weight", "VAE"),
        ("control_model.input_blocks.0.weight", "ControlNet"),
        ("emb_params", "textual inversion embedding"),
        ("double_blocks.0.weight", "bare diffusion model"),
        ("h.0.attn.bias", "unknown"),
    ],
)
def test_inspect_knows_other_kinds(tmp_path, capsys, name, kind):
    main(["inspect", str(write(tmp_path / "a.safetensors", {name: noise(1)})), "--json"])
    assert json.loads(capsys.readouterr().out)["kind"] == kind


def test_bench_times_every_state_beside_its_baselines(tmp_path, capsys):
    path = str(write(tmp_path / "a.safetensors", weights(count=2)))
    assert main(["bench", path, path, "--runs", "2", "--dtype", "bfloat16", "--device", "cpu", "--json"]) == 0
    output = capsys.readouterr()
    first, _ = json.loads(output.out)
    cases = {(case["state"], case["loader"]): case["runs"] for case in first["cases"]}
    for state in ("cold", "cached")[not CAN_DROP_FROM_PAGE_CACHE :]:
        assert {(state, "Warmload"), (state, "safetensors"), (state, "plain read, 1 thread")} <= cases.keys()
    assert len(cases["warm", "Warmload"]) == len(cases["warm", "plain copy"]) == 2
    assert "%|" in output.err


def test_bench_goes_on_without_safetensors_where_that_refuses_the_file(tmp_path, capsys):
    path = write(tmp_path / "a.safetensors", weights(count=1))
    path.write_bytes(path.read_bytes() + b"\r\n")
    assert main(["bench", str(path), "--runs", "1", "--device", "cpu"]) == 0
    assert "Skipped safetensors" in capsys.readouterr().out


def test_bench_notices_a_loader_that_writes_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(baselines, "load_with_safetensors", lambda path, tensors: None)
    path = write(tmp_path / "a.safetensors", weights(count=1))
    assert main(["bench", str(path), "--runs", "1", "--device", "cpu"]) == 1
    assert "gave other values" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA or ROCm GPU")
def test_bench_names_the_gpu(tmp_path, capsys):
    assert main(["bench", str(write(tmp_path / "a.safetensors", weights())), "--runs", "1"]) == 0
    assert torch.cuda.get_device_name() in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", "gone.safetensors"], "was not found"),
        (["bench", "gone.safetensors"], "was not found"),
        (["bench", "a", "--runs", "0"], "1 or more"),
        (["bench", "a", "--device", "cuda:99"], "cuda:99 cannot be used"),
        (["doctor", "--models", "gone"], "not a folder"),
        (["ui", "--models", "gone"], "not a folder"),
        (["ui", "--port", "99999"], "Port 99999"),
    ],
)
def test_bad_input_gets_one_line(capsys, arguments, cause):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_ui_on_a_port_that_is_taken(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["ui", "--port", str(taken.getsockname()[1])]) == 1
    assert "Choose another with --port" in capsys.readouterr().err
