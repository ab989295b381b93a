"""Shards as the real libraries write them."""

import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.files import differences, noise

from warmload import load_into
from warmload.cli import main


def merged(source, tmp_path, *options):
    output = tmp_path / "merged.safetensors"
    assert main(["convert", str(source), str(output), *options]) == 0
    return safetensors.torch.load_file(output)


def test_save_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=300, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    model = transformers.T5EncoderModel(config)
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 2
    reference = safetensors.torch.load_file(tmp_path / "whole" / "model.safetensors")
    assert differences(merged(tmp_path / "sharded", tmp_path), reference) == []
    assert load_into(other := transformers.T5EncoderModel(config), tmp_path / "sharded").missing == ()
    assert differences(other, model.state_dict()) == []


@pytest.mark.skipif(not hasattr(dcp, "HuggingFaceStorageWriter"), reason="this torch saves no slices as safetensors")
@pytest.mark.skipif(sys.platform != "linux", reason="the two processes meet on Linux's loopback")
def test_a_distributed_save_by_two_processes(tmp_path):
    shapes = [(7, 5), (6, 9), (1, 4), (3, 5, 2), (11,), (4, 1), ()]
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.int64] * 2
    whole = {f"t{n}": noise(*shape, dtype=dtypes[n], seed=n) for n, shape in enumerate(shapes)}
    safetensors.torch.save_file(whole, tmp_path / "whole.safetensors")
    script = Path(__file__).parents[1] / "support" / "distributed_save.py"
    subprocess.run([sys.executable, "-P" if sys.version_info >= (3, 11) else "-I", script, tmp_path], check=True)
    assert len(list(tmp_path.glob("slices/*.safetensors"))) == 4
    assert differences(merged(tmp_path / "slices", tmp_path, "--ranks", "2"), whole) == []
