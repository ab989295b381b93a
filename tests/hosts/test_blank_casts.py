import torch
from support import forks
from torch.utils._python_dispatch import TorchDispatchMode


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._to_copy.default:
            self.sizes.append(args[0].numel())
        return operator(*args, **kwargs or {})


def test_reforge_casts_no_blank_weights_and_all_others_as_ever(tmp_path):
    with forks.start("reforge", tmp_path) as host:
        encoder_type = host.module("ldm_patched.modules.sd1_clip").SDClipModel
        with host.module("warmload.hosts.reforge.blank_casts").skipping_blank_casts():
            with Casts() as casts:
                encoder = encoder_type()
            assert (casts.sizes, encoder.large.dtype, encoder.small.tolist()) == ([3], torch.float16, [7, 7, 7])
            encoder.large.data.fill_(5)
            assert encoder.to(torch.float32).large.unique().tolist() == [5]
