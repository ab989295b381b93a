from contextlib import nullcontext as no_init_weights

import torch
from torch import nn


class SDClipModel(nn.Module):
    def __init__(self):
        super().__init__()
        with no_init_weights():
            self.large, self.small = nn.Parameter(torch.empty(600, 600)), nn.Parameter(torch.full((3,), 7.0))
        self.to(torch.float16)
