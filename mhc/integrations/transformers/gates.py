"""Telling, by what it computes, whether an experts module's gate is the SwiGLU that our fused op has."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from mhc.backends.portable.experts import swiglu
from mhc.integrations.transformers.private import gate_of

Form = tuple[bool, float | None]

# For each module: the settings that it was probed with, and the answer.
_probed: WeakKeyDictionary[nn.Module, tuple[list[Any], Form]] = WeakKeyDictionary()

# An older compiler passes no module to a constant function. Compiled experts then run their own gate.
_COMPILER_CAN_PROBE = torch.__version__ >= "2.13"


def swiglu_form(experts: Any) -> Form:
    """Whether the experts' gate is known to be `ops.swiglu`, and with which limit."""
    return _form(experts) if _COMPILER_CAN_PROBE or not torch.compiler.is_compiling() else (False, None)


@torch.compiler.assume_constant_result
def _form(experts: Any) -> Form:
    """Changing a setting probes it again."""
    settings = [value for value in vars(experts).values() if isinstance(value, int | float | None)]
    settings += [getattr(experts, "act_fn", None), getattr(gate_of(experts), "__func__", gate_of(experts))]
    if experts not in _probed or _probed[experts][0] != settings:
        _probed[experts] = settings, _probe(experts)
    return _probed[experts][1]


@torch.no_grad()
def _probe(experts: Any) -> Form:
    tensors = [name for name, _ in (*experts.named_parameters(), *experts.named_buffers())]
    if any("gate_up_proj" not in name and "down_proj" not in name for name in tensors):
        return False, None  # The gate may be learned, and stop being a SwiGLU at the next step.
    hidden = experts.down_proj.shape[-1]

    # A clamp shows as the ratio of the results for a huge `up` and a tiny one.
    tiny, huge = 2.0**-20, 2.0**60
    ends = torch.tensor([[1, tiny], [1, huge]], dtype=torch.float64, device="cpu").repeat_interleave(hidden, 1)
    low, high = gate_of(experts)(ends)[:, 0]
    reach = float(tiny * high / low)
    if not reach > 0:
        return False, None
    limit = float(f"{reach:.12g}") if reach < huge / 2 else None

    # Values of both signs, from 1/64 to 65,536, in no order: a gate that pairs other columns fails too.
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(2, 1 + 2048 // hidden, 2 * hidden, generator=generator, dtype=torch.float64, device="cpu")
    pre = (draws[0] - 0.5).sign() * torch.exp2(22 * draws[1] - 6)
    got, wanted = gate_of(experts)(pre.clone()), swiglu(pre, limit)
    return got.shape == wanted.shape and torch.allclose(got.double(), wanted, rtol=2e-6, atol=1e-12), limit
