"""The first-use check of torch_npu's kernel for `AdamW(fused=True)`."""

import functools
import warnings

import torch
from torch import Tensor

from mhc.backends.npu.vendor import on_trial


@functools.cache
def fused_adamw_works(device: torch.device) -> bool:
    """Whether it takes the steps that plain AdamW takes on the CPU. If not, there is one warning."""
    try:
        with on_trial(device), torch.autocast(device.type, enabled=False):
            got = _steps(device, fused=True)
        if torch.allclose(got, _steps(torch.device("cpu"), fused=False), rtol=1e-3, atol=1e-4):
            return True
        fault = "it differs from the unfused one"
    except Exception as failure:  # A kernel can fail in any way.
        fault = f"{type(failure).__name__}: {failure}"
    message = f"mhc: the NPU's fused AdamW failed its self-check: {fault}. Using the unfused one."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return False


def _steps(device: torch.device, fused: bool) -> Tensor:
    """A weight after three steps, with settings large enough for each of them to show."""
    weight, *grads = (row.to(device) for row in torch.randn(4, 40, generator=torch.Generator().manual_seed(0)))
    optimizer = torch.optim.AdamW([weight], lr=0.1, betas=(0.7, 0.9), eps=0.1, weight_decay=0.5, fused=fused)
    for grad in grads:
        weight.grad = grad
        optimizer.step()
    return weight.cpu()
