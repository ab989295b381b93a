import random
import time
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
from accelerate import init_empty_weights
from support.files import CODES, FLOATS, differences, module_for, noise, weights, write
from torch import nn

from warmload import CheckpointError, WarmCache, load_file, load_into
from warmload.transfer.spans import SPAN_BYTES


def random_tensors(chance):
    tensors = {}
    for index in range(chance.randint(1, 12)):
        shape = [chance.randint(0 if chance.random() < 0.1 else 1, 9) for _ in range(chance.randint(0, 4))]
        if chance.random() < 0.2:  # Lies across reads, which end in the middle of a row.
            shape = [chance.randint(30, 60), chance.randint(1000, 4000), 3, 3]
        tensors[f"t{index}"] = noise(*shape, dtype=chance.choice([*CODES, *FLOATS]), seed=index)
    return tensors


def scramble_strides(module, chance):
    for parameter in module.parameters():
        order = chance.sample(range(parameter.dim()), parameter.dim())
        parameter.data = parameter.data.permute(order).contiguous().permute([order.index(i) for i in sorted(order)])


@pytest.mark.parametrize("dtype", [None, *FLOATS], ids=str)
def test_load_file_equals_safetensors(tmp_path, dtype):
    tensors = {code: noise(7, 3, dtype=stored) for stored, code in CODES.items()} | weights(count=2)
    safetensors.torch.save_file(tensors, path := tmp_path / "a.safetensors")
    assert differences(load_file(path, dtype=dtype), safetensors.torch.load_file(path), dtype) == []


@pytest.mark.parametrize("seed", range(25))
def test_any_layout_reaches_any_strides_in_any_precision(tmp_path, seed):
    chance = random.Random(seed)
    tensors, dtype = random_tensors(chance), chance.choice([None, *FLOATS])
    path = write(tmp_path / "a.safetensors", tensors, misalign=chance.randrange(8))
    assert differences(load_file(path, dtype=dtype), tensors, dtype) == []

    wanted, cache = {name: tensors[name] for name in tensors if name == "t0" or chance.random() < 0.7}, WarmCache(10**9)
    for source in ("disk", "ram"):
        module = module_for(wanted, dtype)
        scramble_strides(module, chance)
        assert load_into(module, path, cache=cache).source == source
        assert differences(module, wanted, dtype) == []


def test_loaded_tensors_are_private_and_outlive_the_file(tmp_path):
    tensors = weights(count=2, shape=(8, 8))
    loaded = load_file(path := write(tmp_path / "a.safetensors", tensors))
    path.unlink()
    assert differences(loaded, tensors) == []
    assert [tensor.untyped_storage().nbytes() for tensor in loaded.values()] == [128, 128]


def test_precision_is_spelt_either_way_and_must_be_a_float(tmp_path):
    path = write(tmp_path / "a.safetensors", {"a": noise(2)})
    assert load_file(path, dtype="bf16")["a"].dtype == load_file(path, dtype="bfloat16")["a"].dtype == torch.bfloat16
    with pytest.raises(ValueError, match="floating-point"):
        load_file(path, dtype=torch.int8)


def test_weights_are_overwritten_in_place(tmp_path):
    tensors = weights()
    module = module_for(tensors)
    before = [(id(parameter), parameter.data_ptr()) for parameter in module.parameters()]
    path, began = write(tmp_path / "a.safetensors", tensors), time.perf_counter()
    report = load_into(module, path)
    assert 0 < report.seconds <= time.perf_counter() - began
    assert [(id(parameter), parameter.data_ptr()) for parameter in module.parameters()] == before
    assert differences(module, tensors) == []
    assert sum(phase.seconds for phase in report.phases) == pytest.approx(report.seconds)
    assert all(part.seconds <= phase.seconds for phase in report.phases for part in phase.parts)


def test_tensors_that_the_module_lacks_are_not_read(tmp_path):
    wanted = weights(count=2)
    ema = noise(2 * SPAN_BYTES)
    path = write(tmp_path / "a.safetensors", {"w0": wanted["w0"], "model_ema.w0": ema, "w1": wanted["w1"]})
    assert load_into(module_for(wanted), path).bytes_read == 2 * 1200 * 2048 * 2


def test_tensors_that_the_file_lacks_keep_their_values(tmp_path):
    module = nn.Linear(2, 2)
    bias = module.bias.detach().clone()
    report = load_into(module, write(tmp_path / "a.safetensors", {"weight": noise(2, 2)}), dtype="fp16")
    assert report.missing == ("bias",)
    assert torch.equal(module.bias, bias.half())


def tied_pair():
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    module[1].weight = module[0].weight
    return module


@pytest.mark.parametrize("stored_names", [["0.weight"], ["1.weight"], ["0.weight", "1.weight"]], ids="+".join)
@pytest.mark.parametrize(
    "building", [nullcontext, lambda: torch.device("meta"), init_empty_weights], ids=["cpu", "meta", "empty"]
)
def test_tied_weights_stay_tied(tmp_path, stored_names, building):
    with building():
        module = tied_pair()
    report = load_into(module, write(tmp_path / "a.safetensors", dict.fromkeys(stored_names, noise(4, 4))))
    assert module[0].weight is module[1].weight
    assert torch.equal(module[0].weight, noise(4, 4).float())
    assert report.missing == ()


def test_a_transformers_model_ties_its_head_and_an_empty_buffer_is_reported(tmp_path):
    class Model(nn.Module):
        base_model_prefix = "body"

        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Embedding(4, 4), nn.Linear(4, 4, bias=False)
            self.register_buffer("positions", torch.zeros(4), persistent=False)

        def tie_weights(self):
            self.head.weight = self.body.weight

    with torch.device("meta"):
        model = Model()
    assert load_into(model, write(tmp_path / "a.safetensors", {"weight": noise(4, 4)})).missing == ("positions",)
    assert torch.equal(model.head.weight, noise(4, 4).float())


def test_a_module_built_empty_is_materialised(tmp_path):
    def build():
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))

    original = build()
    with init_empty_weights():
        module = build()
    module[0].weight.requires_grad_(False)
    load_into(module, write(tmp_path / "a.safetensors", original.state_dict()), dtype=torch.bfloat16)
    assert differences(module, original.state_dict(), torch.bfloat16) == []
    assert [parameter.requires_grad for parameter in module.parameters()] == [False, True, True, True]


def test_a_module_made_in_inference_mode(tmp_path):
    tensors = weights(count=2)
    with torch.inference_mode():
        module = module_for(tensors, torch.float32)
    load_into(module, write(tmp_path / "a.safetensors", tensors))
    assert differences(module, tensors, torch.float32) == []


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"weight": noise(2, 2), "bias": noise(3)}, r"bias has the shape \[3\] in the file and \[2\]"),
        ({"lora_unet_x.lora_up.weight": noise(2, 2)}, "it is a LoRA"),
        ({"decoder.conv_in.weight": noise(2, 2)}, "it is a VAE"),
    ],
    ids=["shape", "lora", "vae"],
)
def test_a_file_that_does_not_fit_leaves_the_module_untouched(tmp_path, stored, cause):
    module = nn.Linear(2, 2)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with pytest.raises(CheckpointError, match=cause):
        load_into(module, write(tmp_path / "a.safetensors", stored), dtype="fp16")
    assert differences(module, before) == []
