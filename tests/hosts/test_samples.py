import pytest
import torch

from warmload.hosts.forks.samples import Samples


def weights():
    generator = torch.Generator().manual_seed(1)
    shapes = {"matrix": (64, 47), "short": (5,), "scalar": (), "none": (0,), "kernel": (8, 8, 3, 3)}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    tensors["kernel"] = tensors["kernel"].to(memory_format=torch.channels_last)
    return tensors | {"half": tensors["matrix"].half(), "fp8": tensors["matrix"].to(torch.float8_e4m3fn)}


def test_a_plain_cast_or_another_layout_is_no_change():
    samples, tensors = Samples(weights()), weights()
    assert samples.first_changed(tensors) is None
    tensors["matrix"], tensors["kernel"] = tensors["matrix"].half(), tensors["kernel"].contiguous()
    assert samples.first_changed(tensors) is None


@pytest.mark.parametrize("key", ["matrix", "short", "scalar", "kernel", "half", "fp8"])
def test_the_changed_tensor_is_named(key):
    tensors = weights()
    samples = Samples(tensors)
    tensors[key].copy_((tensors[key].float() * 2).to(tensors[key].dtype))
    assert samples.first_changed(tensors) == key
