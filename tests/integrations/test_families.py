"""The experts module of every MoE family in the installed transformers, against its own eager forward."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import mhc
import mhc.integrations.transformers


class AnyConfig:
    """Small sizes, under whichever names a family has for them."""

    swiglu_limit, swiglu_limits, swiglu_alpha, limit_after_act = 2.0, (2.0,), 1.7, True

    def __getattr__(self, name):
        for pattern, value in {
            "limit|bias": None,
            "intermediate|ffn": 24,
            "size|dim": 16,
            "num_|^n_": 4,
            "act": "silu",
            "eps": 1e-6,
            "beta|scale|softcap": 1.5,
        }.items():
            if re.search(pattern, name):
                return value
        raise AttributeError(name)


def experts_classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(
            r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", path.read_text(), re.MULTILINE
        ):
            yield name, getattr(importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name)


def compare(experts_class):
    config, results = AnyConfig(), []
    experts = (
        experts_class(config, 0)
        if "layer_idx" in inspect.signature(experts_class).parameters
        else experts_class(config)
    )
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    x, weights = torch.randn(9, 16, requires_grad=True), torch.rand(9, 2, requires_grad=True)
    ids, upstream = torch.rand(9, 4).argsort()[:, :2], torch.randn(9, 16)
    for implementation in ("eager", "mhc"):
        config._experts_implementation = implementation
        out = experts(x, ids, weights)
        results.append((out, torch.autograd.grad(out, [x, weights, *experts.parameters()], upstream)))
    assert_close(*results, atol=5e-5, rtol=1e-4)


@pytest.mark.slow
def test_every_family_equals_eager():
    """Run with -s to see how many there are."""
    fused, failures = [], {}
    for name, experts_class in experts_classes():
        mhc.backends.clear_used()
        try:
            compare(experts_class)
        except Exception as error:
            failures[name] = repr(error)
        fused.append("swiglu" in mhc.backends.used())
    print(f"\n{len(fused)} experts classes, {sum(fused)} of them on the fused op")
    assert len(fused) > 40
    assert not failures
