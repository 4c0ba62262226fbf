"""Balancing the routers of a stock transformers model in its family's own way.

A family may have a selection bias, which transformers loads but never moves; a balance loss, which its class computes
or its config only declares; or both.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mhc.errors import UsageError
from mhc.integrations.transformers import layers, versions
from mhc.nn import MoE
from mhc.nn.balancing import LossFreeBias

LOSS_WEIGHT = re.compile(r"(router_)?aux_loss_(coef|alpha)")
FAMILY_LOSS = "load_balancing_loss_func"


class StockRouter(NamedTuple):
    module: nn.Module
    logits_index: int  # Where the logits are in its output.
    bias_name: str | None  # The model's name for its selection bias.
    num_experts: int | None  # A bias may have further entries, for choices that run no expert.


def find_routers(model: Any) -> list[StockRouter]:
    """The modules from which transformers records router logits. A hash layer's is not among them."""
    recorder = versions.find("utils.output_capturing", "OutputRecorder")
    modules = dict(model.named_modules())
    specs = []
    for module in modules.values():
        if isinstance(module, versions.find("modeling_utils", "PreTrainedModel")):
            declared = module.can_record_outputs.get("router_logits", [])
            specs += declared if isinstance(declared, list) else [declared]
    specs = [spec if isinstance(spec, recorder) else recorder(spec, index=1) for spec in specs]
    routers = []
    for name, module in modules.items():
        for spec in specs:
            if isinstance(module, spec.target_class) and (spec.layer_name or "") in name:
                routers.append(StockRouter(module, spec.index, *_selection_bias(modules, name)))
                break
    return routers


def _selection_bias(modules: dict[str, nn.Module], router: str) -> tuple[str | None, int | None]:
    """The name of a router's bias, which it or the block of its experts holds, and the number of those experts."""
    block = router
    while block and not isinstance(getattr(modules[block], "experts", None), nn.Module):
        block = block.rpartition(".")[0]
    if not block:
        return None, None
    num_experts = next((len(p) for p in modules[block].get_submodule("experts").parameters() if p.ndim == 3), None)
    for owner, recurse in ((router, True), (block, False)):
        module = modules[owner]
        for name, tensor in (*module.named_buffers(owner, recurse), *module.named_parameters(owner, recurse)):
            # A plain `bias` belongs to a linear map, and is trained.
            if re.search(r"_bias(es)?$", name) and num_experts and tensor.numel() == tensor.shape[-1] >= num_experts:
                return name, num_experts
    return None, num_experts


class StockRouters:
    """The balancing of a model's stock routers. It is false if there are none; `mhc.MoE` layers balance themselves.

        with routers.recording():
            output = model(ids, **routers.forward_kwargs)
        balance_loss = routers.loss(output)
        ...
        routers.update()  # After the optimiser's step.

    Only forwards inside `recording` count, so keep the backward outside it, where checkpointed layers run again.
    A bias moves by `bias_rate` in a step, as in DeepSeek-V3. That of a frozen router stays, as no adapter holds it.

    Attributes:
        weight: The declared coefficient of the balance loss; 0 if there is none.
        computes_loss: Whether the model's class computes that loss, and adds it to its own, given `forward_kwargs`.
        moves_bias: Whether any router has a selection bias.
    """

    def __init__(self, model: Any, bias_rate: float = 1e-3) -> None:
        self._model = layers.unwrapped(model)
        self._routers = find_routers(self._model)
        self._rule = LossFreeBias(bias_rate)
        self._loads: dict[str, Tensor] = {}
        self._routings: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self.moves_bias = any(router.bias_name for router in self._routers)

        config = self._model.config.get_text_config(decoder=True)
        computed, declared = _loss_weight(self._model), _loss_weight(config)
        self.computes_loss = bool(self._routers) and computed is not None
        weight = computed if computed is not None or self.moves_bias else declared
        self.weight = float(weight or 0) if self._routers else 0.0
        what = f"{type(self._model).__name__} ({self._model.config.model_type})"
        if self._routers and weight is None and not self.moves_bias:
            raise UsageError(
                f"cannot tell how to balance the experts of {what}, which has no selection bias and declares no "
                "balance loss: add router_aux_loss_coef to its config.json, such as 0.001, or 0 for no balancing"
            )
        if not self._routers and declared != 0 and _has_routed_experts(self._model):
            raise UsageError(
                f"cannot balance the experts of {what}, which does not declare its routers: to train it with no "
                "balancing, set router_aux_loss_coef to 0 in its config.json"
            )

        needs_logits = self.weight and not self.computes_loss
        self._observed = [router for router in self._routers if router.bias_name or needs_logits]
        for router in self._observed:
            if not layers.replaced(router.module):
                layers.check_replaceable(router.module)
                layers.replace_forward(router.module, _observed_forward)
            if router.bias_name:  # Loading may unfreeze one that is a parameter, which never gets a gradient.
                self._bias(router.bias_name).requires_grad_(False)

    def __bool__(self) -> bool:
        return bool(self._routers)

    @property
    def forward_kwargs(self) -> dict[str, Any]:
        """What a training forward needs for `loss`."""
        return {"output_router_logits": True} if self.computes_loss and self.weight else {}

    @contextmanager
    def recording(self, mask: Tensor | None = None) -> Iterator[None]:
        """Count one forward. `mask` [batch, length] is 0 at padding, and should be the model's `attention_mask`."""
        self.start(mask)
        try:
            yield
        finally:
            self.stop()

    def start(self, mask: Tensor | None = None) -> None:
        """Enter `recording`, for callers that have only hooks."""
        self._routings.clear()
        for router in self._observed:
            observer = self._count if router.bias_name else self._keep
            vars(router.module)["observer"] = functools.partial(observer, router, mask)

    def stop(self) -> None:
        for router in self._observed:
            vars(router.module).pop("observer", None)

    def loss(self, output: Any, mask: Tensor | None = None) -> Tensor | None:
        """The weighted balance loss of the forward that gave `output`, a mean over its tokens; or None.

        mask: that of `recording`, if the model was not given it.
        """
        if not self.weight:
            return None
        losses = (
            [self._own_loss(output, mask)] if self.computes_loss else [_switch_loss(*one) for one in self._routings]
        )
        self._routings.clear()
        if not losses or losses[0] is None:
            raise UsageError("a balance loss needs a forward inside recording(), with forward_kwargs")
        trained = any(_trains(router.module) for router in self._routers)
        if trained and torch.is_grad_enabled() and not any(loss.requires_grad for loss in losses):
            raise UsageError(
                "the routers ran under reentrant activation checkpointing, where their loss can have no gradient: "
                "checkpoint with use_reentrant=False"
            )
        return self.weight * torch.stack([loss.to(losses[0].device) for loss in losses]).sum()

    @torch.no_grad()
    def update(self, group: "dist.ProcessGroup | None" = None) -> None:
        """Move each bias by the step's load. Under torch.distributed, every rank of `group` must call it."""
        sizes = {r.bias_name: r.num_experts for r in self._routers if r.bias_name and r.num_experts and self._moves(r)}
        if sizes:
            device = self._bias(next(iter(sizes))).device
            loads = [self._loads.get(name, torch.zeros(size, dtype=torch.int64)) for name, size in sizes.items()]
            joined = torch.cat([load.to(device) for load in loads])
            if dist.is_available() and dist.is_initialized():
                dist.all_reduce(joined, group=group)
            for name, load in zip(sizes, joined.split(list(sizes.values())), strict=True):
                self._shift(name, load)
        self.discard()

    def discard(self) -> None:
        """Forget the load since the last `update`, as after a step that was skipped."""
        self._loads.clear()

    def _own_loss(self, output: Any, mask: Tensor | None) -> Any:
        """The family's loss, taken again without the padding if its module has the usual function for that."""
        modules = (vars(sys.modules[cls.__module__]) for cls in type(self._model).__mro__)  # FSDP makes a subclass.
        function = next((names[FAMILY_LOSS] for names in modules if FAMILY_LOSS in names), None)
        top_k = getattr(self._model, "num_experts_per_tok", None)
        if mask is None or function is None or top_k is None or not getattr(output, "router_logits", None):
            return output.aux_loss
        return function(output.router_logits, output.router_logits[0].shape[-1], top_k, mask)

    def _bias(self, name: str) -> Tensor:
        owner, _, leaf = name.rpartition(".")
        return getattr(self._model.get_submodule(owner), leaf)

    def _moves(self, router: StockRouter) -> bool:
        """Under PEFT, only a bias in a module that the adapter saves whole."""
        adapted = getattr(self._model, "peft_config", None)
        return _trains(router.module) and (not adapted or ".modules_to_save." in str(router.bias_name))

    def _shift(self, name: str, load: Tensor) -> None:
        bias = self._bias(name)
        if bias.element_size() < 4:
            bias.data = bias.data.float()
        shift = self._rule.shift(load, 1).to(bias.device)
        if spare := bias.numel() - len(load):  # The share of the choices that run no expert must not drift.
            shift = nn.functional.pad(shift - shift.mean(), (0, spare))
        shift = shift.view(bias.shape).to(bias.dtype)
        if hasattr(bias, "device_mesh"):  # FSDP shards a bias that is a parameter.
            from torch.distributed.tensor import distribute_tensor

            shift = distribute_tensor(shift, bias.device_mesh, bias.placements, src_data_rank=None)  # type: ignore[attr-defined]
        bias += shift

    def _count(self, router: StockRouter, mask: Tensor | None, output: Any) -> None:
        assert router.bias_name
        assert router.num_experts
        if (at := _choice_index(output)) is None:
            raise versions.moved(f"{type(router.module).__name__} does not return the experts that it chose")
        weights, chosen = (part.detach().flatten(0, -2) for part in output[at - 1 : at + 1])
        counted = (weights != 0) & (chosen < router.num_experts) & _real(mask, chosen).reshape(-1, 1)
        load = _slots(chosen.flatten() * counted.flatten(), counted.flatten(), router.num_experts)
        self._loads[router.bias_name] = self._loads.get(router.bias_name, 0) + load

    def _keep(self, router: StockRouter, mask: Tensor | None, output: Any) -> None:
        """The loss is computed later: what it saved for backward here would be missing in a recomputation."""
        logits, at = output[router.logits_index], _choice_index(output)
        chosen = logits.detach().topk(getattr(router.module, "top_k", 1)).indices if at is None else output[at]
        self._routings.append((logits, chosen, mask))


def _observed_forward(router: nn.Module, own_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """No forward hook would do: `torch.compile` reuses a graph that it traced while the hook was absent."""
    output = own_forward(*args, **kwargs)
    _tell_observer(router, output)
    return output


@torch.compiler.disable
def _tell_observer(router: nn.Module, output: Any) -> None:
    if observer := vars(router).get("observer"):
        observer(output)


def _switch_loss(logits: Tensor, chosen: Tensor, mask: Tensor | None) -> Tensor:
    """A layer's `E * sum_e f[e] * P[e]`, as in the Switch Transformer and DeepSeek-V2: 1 when the load is even."""
    logits, chosen = logits.flatten(0, -2).float(), chosen.flatten(0, -2)
    # Some families record probabilities under the name of logits.
    normalised = (logits >= 0).all() & ((logits.sum(-1) - 1).abs() < 0.01).all()
    probabilities = torch.where(normalised, logits, logits.softmax(-1))
    real = _real(mask, chosen).reshape(-1, 1)
    load = _slots(chosen.flatten(), real.expand_as(chosen).flatten(), logits.shape[1])
    mean = (probabilities * real).sum(0) / real.sum().clamp(min=1)
    return len(load) * (load / load.sum().clamp(min=1) * mean).sum()


def _loss_weight(holder: Any) -> float | None:
    return next((v for key, v in vars(holder).items() if LOSS_WEIGHT.fullmatch(key) and v is not None), None)


def _has_routed_experts(model: nn.Module) -> bool:
    """Whether there are stock experts whose choice is learned, and not read from a table of token ids."""
    return any(
        isinstance(getattr(block, "experts", None), nn.Module)
        and not isinstance(block, MoE)
        and type(block).__module__.startswith("transformers.")
        and all(buffer.is_floating_point() for buffer in block.buffers())
        for block in model.modules()
    )


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _choice_index(output: Any) -> int | None:
    """Where the chosen experts [tokens, top_k] are in a router's output. Their weights come just before."""
    return next((i for i, part in enumerate(output) if isinstance(part, Tensor) and not part.is_floating_point()), None)


def _real(mask: Tensor | None, chosen: Tensor) -> Tensor:
    """Which tokens are no padding: [batch, length], or [tokens]."""
    if mask is None or mask.ndim != 2:
        return torch.ones(len(chosen), dtype=torch.bool, device=chosen.device)
    return mask[:, -(len(chosen) // len(mask)) :].to(chosen.device) != 0


def _slots(chosen: Tensor, counted: Tensor, num_experts: int) -> Tensor:
    """[slots], [slots] -> [E]. `bincount` would need a host sync, and int64 sums an Ascend's auxiliary CPU."""
    return chosen.new_zeros(num_experts, dtype=torch.int32).scatter_add(0, chosen.long(), counted.int()).long()
