"""Small models and tensors for the tests of the export formats."""

import torch

from mhc.models import Transformer

SMALL = {"vocab_size": 257, "dim": 16, "layers": 1, "heads": 2, "hidden_dim": 8, "num_experts": 4, "quant": "none"}


def scrambled(**options):
    """A model far from its start, where every coefficient depends on the token and the bias changes the routing."""
    model = Transformer(**SMALL | {"init_std": 0.3} | options).eval()
    # Unconstrained coefficients far from their start cancel the streams, and fp32 itself then errs by 1e-4.
    reach = 0.1 if model.config["connection"] == "hc" else 1
    for name, tensor in model.state_dict().items():
        if name.endswith(".scale"):
            tensor.uniform_(0.5 * reach, reach)
        elif name.endswith(".bias") and "router" not in name:
            tensor.lerp_(0.7 * torch.randn_like(tensor), reach)
        elif tensor.is_floating_point():
            tensor.add_(0.1 * torch.randn_like(tensor))
    return model


def stock_config(model):
    """The `model_config` of a transformers model."""
    return {"pretrained": model.config.to_dict(), "upcycle": None, "connections": None}


def assorted():
    """Tensors of odd sizes, so that most offsets are unaligned; the half dtypes in every bit pattern."""
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    return {
        "int8": torch.tensor([-128, 0, 127], dtype=torch.int8),
        "fp32": torch.randn(5, 3).T,
        "bf16": patterns.view(torch.bfloat16).clone(),
        "bool": torch.tensor([True, False, True]),
        "int64": torch.tensor([257, 2**40 + 1]),
        "fp16": patterns.view(torch.float16).view(256, 256).clone(),
        "scalar": torch.tensor(0.3001),
        "empty": torch.zeros(0, 3),
        "fp8": torch.randn(7).to(torch.float8_e4m3fn),
        "fp64": torch.randn(2, dtype=torch.float64),
    }


def bits(tensor):
    return torch.tensor([], dtype=torch.uint8).set_(tensor.flatten().clone().untyped_storage()).numpy().tobytes()


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert bits(found[name]) == bits(tensor), name
