from contextlib import nullcontext

import torch

cpu = device = torch.device("cpu")
fp8 = False
autocast = nullcontext
