"""How large the doctor's inputs and models are. On an accelerator all have one width, so that they share kernels."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

STREAMS = 4


class Size(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    tokens: int
    dim: int
    experts: int = 8
    top_k: int = 4
    layers: int = 1  # of a model, like the next two
    vocab: int = 64
    seq_len: int = 32

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {self.tokens} x {self.dim}"

    @property
    def hidden(self) -> int:
        return 3 * self.dim // 8

    @property
    def heads(self) -> int:
        return max(4, self.dim // 128)

    @property
    def wide_device(self) -> torch.device:
        """Where float64 runs. NPUs and MPS have none."""
        return self.device if self.device.type == "cuda" else torch.device("cpu")

    def data(self, *shape: int) -> Tensor:
        """[tokens, *shape]"""
        return torch.randn(self.tokens, *shape, device=self.device).to(self.dtype)

    def autocast(self) -> AbstractContextManager[Any]:
        """Its cache of weights stays off, as a CUDA graph needs."""
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def model_options(self) -> dict[str, Any]:
        """The keywords of a `Transformer` that is laid out like Qwen3-MoE."""
        attention = {"heads": self.heads, "kv_heads": self.heads // 4, "qk_norm": True}
        experts = {"num_experts": self.experts, "top_k": self.top_k, "hidden_dim": self.hidden, "quant": "none"}
        stream_dtype = str(self.dtype).removeprefix("torch.")
        return {"dim": self.dim, "layers": self.layers, "stream_dtype": stream_dtype, **attention, **experts}


class Sizes(NamedTuple):
    checked: Size  # ops and layers
    other_dtype: Size
    vocabulary: Size
    trained: Size
    timed: Size  # One of a step's micro-batches.


def full_sizes(device: torch.device) -> Sizes:
    """Checks have a number of tokens that fills no tile."""
    if device.type in ("cpu", "mps"):
        checked = Size(device, torch.float32, 1021, 256, experts=16)
        return Sizes(
            checked,
            checked._replace(dtype=torch.bfloat16, tokens=515),
            checked._replace(tokens=640, dim=64, vocab=50_257, seq_len=320),
            checked._replace(tokens=256, dim=64, layers=2),
            checked._replace(tokens=512, layers=2, vocab=8192, seq_len=256),
        )
    gib = torch.get_device_module(device).get_device_properties(device.index).total_memory / 2**30
    # An NPU's float64 runs on the host, which is slow.
    tokens, experts = (16_387, 128) if device.type == "cuda" and gib > 70 else (4099, 32)
    checked = Size(device, torch.bfloat16, tokens, 2048, experts, top_k=8)
    model = checked._replace(tokens=2048, experts=32)
    # The timed model and transformers' are on the device together. With 6 layers, that is about 60 GiB.
    layers, tokens = (6 if gib > 70 else 4 if gib > 55 else 2, 8192) if gib > 38 else (1, 4096)
    return Sizes(
        checked,
        checked._replace(dtype=torch.float32),
        model._replace(tokens=4096, vocab=151_936, seq_len=2048),
        model._replace(layers=2),
        model._replace(tokens=tokens, layers=layers, vocab=65_536, seq_len=4096),
    )
