import pytest
import torch
from support import forks

DETECTION = "ldm_patched.modules.model_detection"


class Name(str):
    looks = 0

    def startswith(self, prefix):
        self.looks += 1
        return super().startswith(prefix)


@pytest.mark.parametrize(
    ("pattern", "count"), [("blocks.{}.", 12), ("blocks.1.inner.{}", 2), ("{}.", 1), ("absent.{}.", 0), ("{{.{}", 1)]
)
def test_a_fork_counts_the_same_blocks_and_looks_at_other_names_once(tmp_path, pattern, count):
    other = Name("vae.weight")
    names = [other, "0.a", "{.0", "blocks.1.inner.0", "blocks.1.inner.1", *(f"blocks.{n}.w" for n in (*range(12), 13))]
    with forks.start("reforge", tmp_path) as host:
        count_blocks = host.module(DETECTION).count_blocks
        assert count_blocks(names, pattern) == count
        assert other.looks == 1 or pattern.startswith("{")
        assert count_blocks.__wrapped__(names, pattern) == count


def unet(channels=4, blocks=2, **others):
    return {f"unet.input_blocks.{n}.0.weight": torch.zeros(channels, 3) for n in range(blocks)} | others


def test_a_unet_is_detected_once_and_each_caller_gets_a_config_of_its_own(tmp_path):
    with forks.start("reforge", tmp_path) as host:
        module = host.module(DETECTION)
        for _ in range(3):
            config = module.detect_unet_config(unet(), "unet.")
            assert config == {"channels": [4], "blocks": 2, "is_large": False}
            config["channels"].append(5)
        assert len(module.detections) == 1


def test_other_names_shapes_metadata_and_values_are_detected_as_by_stock(tmp_path):
    questions = [(unet(), None), (unet(channels=8), None), (unet(blocks=3), None), (unet(), {"kind": "other"})]
    questions += [(unet(tested=torch.tensor([value])), None) for value in (0, 2)]
    with forks.start("reforge", tmp_path) as host:
        detect = host.module(DETECTION).detect_unet_config
        expected = [detect.__wrapped__(tensors, "unet.", metadata) for tensors, metadata in questions]
        assert [detect(tensors, "unet.", metadata) for tensors, metadata in questions * 2] == expected * 2
