"""Connection weights in the conventions of transformers (DeepSeek-V4) and Liger-Kernel.

Each function takes one connection or a whole model, and returns a state dict. The connections' tensors in it
are copies; all other entries pass through. With n streams there are R = 2n + n*n rows:

    ours           weight [R, n*dim]   bias [R]   scale [3]                          branch.*
    transformers   fn     [R, n*dim]   base [R]   scale [3]
    Liger          phi    [n*dim, R]   b    [R]   alpha_pre, alpha_post, alpha_res   layer.*
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from mhc.errors import UsageError
from mhc.nn import HyperConnection

State = dict[str, Tensor]

OURS = ("weight", "bias", "scale")
TRANSFORMERS = ("fn", "base", "scale")
LIGER = ("phi", "b", "alpha_pre", "alpha_post", "alpha_res")


def from_transformers(source: nn.Module | Mapping[str, Tensor]) -> State:
    """`DeepseekV4HyperConnection` weights, as `HyperConnection`'s. Exact."""
    state = _state(source)
    return _convert(state, _found(state, TRANSFORMERS), TRANSFORMERS, OURS, _unchanged)


def to_transformers(module: nn.Module) -> State:
    """`HyperConnection` weights, as `DeepseekV4HyperConnection`'s. Exact."""
    return _convert(*_exported(module), OURS, TRANSFORMERS, _unchanged)


def from_liger(source: nn.Module | Mapping[str, Tensor]) -> State:
    """`LigerMHC` weights, as `HyperConnection`'s. See `to_liger` for how close the two are."""
    for module in source.modules() if isinstance(source, nn.Module) else ():
        if hasattr(module, "phi") and getattr(module, "post_mult", 2) != 2:
            raise UsageError(f"our post is 2 * sigmoid, so post_mult={module.post_mult} cannot be converted")

    def convert(phi: Tensor, b: Tensor, *alphas: Tensor) -> Sequence[Tensor]:
        return *_res_transposed(phi.mT, b), torch.stack(alphas)

    state = _state(source)
    return _convert(state, _found(state, LIGER), LIGER, OURS, convert, branch=("layer.", "branch."))


def to_liger(module: nn.Module) -> State:
    """`HyperConnection` weights, as `LigerMHC`'s, which should be built with `pre_eps` equal to our `eps`.

    Liger mixes by res where we mix by its transpose, so res's logits are transposed. Sinkhorn then ends on the
    other axis, and the two results agree only as far as it has converged. Liger's `phi` is fp16 unless it is built
    with `phi_dtype=torch.float32`, and a `post_mult` other than 2 has no counterpart.
    """

    def convert(weight: Tensor, bias: Tensor, scale: Tensor) -> Sequence[Tensor]:
        weight, bias = _res_transposed(weight, bias)
        return weight.mT, bias, *scale

    return _convert(*_exported(module), OURS, LIGER, convert, branch=("branch.", "layer."))


def _state(source: nn.Module | Mapping[str, Tensor]) -> State:
    return dict(source.state_dict() if isinstance(source, nn.Module) else source)


def _found(state: State, names: Sequence[str]) -> list[str]:
    """The prefixes of the connections in a state dict."""
    prefixes = [key.removesuffix(names[0]) for key in state if key.rpartition(".")[2] == names[0]]
    if not prefixes:
        raise UsageError(f"there is no connection to convert: expected tensors named {', '.join(names)}")
    if missing := [prefix + name for prefix in prefixes for name in names if prefix + name not in state]:
        raise UsageError(f"the state dict lacks {', '.join(missing)}")
    return prefixes


def _exported(module: nn.Module) -> tuple[State, list[str]]:
    """A module's state dict, and the prefixes of its connections."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"give the module, not a {type(module).__name__}: weights alone do not show their kind")
    connections = {name: part for name, part in module.named_modules() if isinstance(part, HyperConnection)}
    if not connections:
        raise UsageError(f"this {type(module).__name__} holds no HyperConnection")
    for name, connection in connections.items():
        if connection.kind != "mhc":
            raise UsageError(f"{name or 'the connection'} is of kind {connection.kind!r}; only 'mhc' exists elsewhere")
    state = _state(module)
    prefixes = [name and f"{name}." for name in connections]
    if any(prefix + "weight" not in state for prefix in prefixes):
        raise UsageError("these connections keep DeepSeek-V4's keys: convert them with from_transformers first")
    return state, prefixes


def _streams(weight: Tensor, bias: Tensor) -> int:
    n = math.isqrt(bias.numel() + 1) - 1
    if n < 2 or bias.shape != (2 * n + n * n,) or weight.ndim != 2 or len(weight) != len(bias) or weight.shape[1] % n:
        raise UsageError(
            f"a projection of {list(weight.shape)} with a bias of {list(bias.shape)} is no connection's: "
            "n streams have 2n + n*n rows of n*dim"
        )
    return n


def _unchanged(weight: Tensor, bias: Tensor, scale: Tensor) -> Sequence[Tensor]:
    _streams(weight, bias)
    return weight, bias, scale


def _res_transposed(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    n = _streams(weight, bias)
    rows = torch.arange(len(bias), device=bias.device)
    rows = torch.cat([rows[: 2 * n], rows[2 * n :].view(n, n).T.flatten()])
    return weight[rows], bias[rows]


def _convert(
    state: State,
    prefixes: list[str],
    old: Sequence[str],
    new: Sequence[str],
    convert: Callable[..., Sequence[Tensor]],
    branch: tuple[str, str] | None = None,
) -> State:
    for prefix in sorted(prefixes, reverse=True):  # Inner connections first: renaming a branch moves them.
        tensors = convert(*(state.pop(prefix + name) for name in old))
        for name, tensor in zip(new, tensors, strict=True):
            state[prefix + name] = tensor.clone(memory_format=torch.contiguous_format)
        if branch is not None:
            for key in [key for key in state if key.startswith(prefix + branch[0])]:
                state[prefix + branch[1] + key.removeprefix(prefix + branch[0])] = state.pop(key)
    return state
