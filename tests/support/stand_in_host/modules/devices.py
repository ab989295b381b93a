from contextlib import nullcontext

import torch

cpu = device = torch.device("cpu")
fp8 = False
dtype_vae = torch.float16
autocast = nullcontext


def torch_gc():
    pass
