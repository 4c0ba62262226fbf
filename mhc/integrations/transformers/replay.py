"""Recording and replaying the routing of transformers' MoE blocks, and of our export's.

Families score and weigh in many ways, but each picks its experts in one step: a top-k or a sort of scores [T, E], or a
look-up in a table of token ids. Only that step's result is replaced, so the family's own code gives the weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mhc import private
from mhc.errors import UsageError
from mhc.integrations.transformers import layers
from mhc.integrations.transformers.stock_routers import find_routers
from mhc.nn import MoE
from mhc.nn.tape import Tape, call_shape, filled

_TOP_K, _SORT = (torch.topk, Tensor.topk), (torch.sort, Tensor.sort)
_MASKED_FILL = (torch.masked_fill, Tensor.masked_fill)


def taped_blocks(model: nn.Module) -> set[nn.Module]:
    """The blocks with routed experts, other than `mhc.MoE`. Each now follows its `routing_tape` if it has one."""
    blocks: list[Any] = [
        module
        for module in model.modules()
        if isinstance(getattr(module, "experts", None), nn.Module)
        and "experts" in dict(module.named_children())
        and not isinstance(module, MoE)
    ]
    covered = {module for block in blocks for module in block.modules()}
    if left := [router.module for router in find_routers(model) if router.module not in covered]:
        raise UsageError(f"cannot record or replay a {type(left[0]).__name__}, which is in no block with `experts`")
    for block in blocks:
        if not hasattr(block, "routing_tape"):
            layers.check_replaceable(block)
            layers.replace_forward(block, _taped_forward)
            block.routing_tape, block.routing_widths = None, _widths(block)
    return set(blocks)


def _widths(block: Any) -> tuple[int, ...]:
    """What the number of experts may be. A rank may hold only some, and a router may have choices that run none."""
    widths = {len(block.experts)} if isinstance(block.experts, nn.ModuleList | nn.ModuleDict) else set()
    for name, weight in block.named_parameters():
        if weight.ndim == {"experts": 3, "gate": 2, "router": 2}.get(name.partition(".")[0]):
            widths.add(len(weight))
    return tuple(sorted(widths))


def _taped_forward(block: Any, own_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tape = block.routing_tape
    if tape is None or private.exporting():
        return own_forward(*args, **kwargs)
    if not (torch.compiler.is_compiling() or tape.is_open or private.recomputing()):
        return own_forward(*args, **kwargs)
    choice = _Choice(block, tape, args[0] if args else kwargs["hidden_states"])
    with choice:
        output = own_forward(*args, **kwargs)
    if choice.steps != 1:
        raise UsageError(
            f"cannot record or replay the routing of a {type(block).__name__}, which does not pick its experts in one "
            f"top-k of its scores (it took {choice.steps})"
        )
    return output


class _Choice(TorchFunctionMode):
    """Passes the step that picks the experts through the tape."""

    def __init__(self, block: Any, tape: Tape, x: Tensor) -> None:
        super().__init__()
        self.tape, self.x, self.widths, self.steps = tape, x, block.routing_widths, 0
        self.top_k = getattr(getattr(block, "config", None), "num_experts_per_tok", None)
        self.tables = [table for table in block.buffers() if table.ndim == 2 and not table.is_floating_point()]
        self.grouped = any(hasattr(part, "topk_group") for part in (block, *block.children()))
        self.masked: Tensor | None = None
        self.unmasked: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.__getitem__ and isinstance(args[1], Tensor) and any(args[0] is t for t in self.tables):
            return self._through_tape(result, self.widths[-1])
        if func in _MASKED_FILL and self._are_scores(args[0]):
            self.masked, self.unmasked = result, args[0]
        elif (func in _TOP_K or (func in _SORT and self.top_k)) and args and self._are_scores(args[0]):
            own = result[1] if func in _TOP_K else result[1][..., : self.top_k]
            ids = self._through_tape(own, args[0].shape[-1])
            if ids is not own or torch.compiler.is_compiling():
                # A replayed expert has its score even if its group is shut today.
                scores: Any = self.unmasked if args[0] is self.masked else args[0]
                kind = torch.return_types.topk if func in _TOP_K else torch.return_types.sort
                return kind((scores.gather(-1, ids), ids))
        return result

    def _are_scores(self, values: Tensor) -> bool:
        """In a step of generation, scores by group [T, 1, E] would look like scores [batch, length, E]."""
        by_token = values.shape[:-1] == (self.x.shape[:-1].numel(),)
        as_given = values.shape[:-1] == self.x.shape[:-1] and not self.grouped
        return (by_token or as_given) and values.is_floating_point() and values.shape[-1] in self.widths

    def _through_tape(self, own: Tensor, experts: int) -> Tensor:
        self.steps += 1
        if self.steps > 1:
            return own
        shape, flat = call_shape(self.x, own.shape[-1]), own.flatten(0, -2)
        ids = self.tape.note(filled(self.tape.given(flat, shape, experts), flat), shape)
        return own if ids is flat else ids.view(own.shape).to(own.dtype)
