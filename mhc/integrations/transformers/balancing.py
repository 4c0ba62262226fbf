"""Load balancing under transformers' `Trainer` and its subclasses, such as TRL's.

Only some trainers backpropagate the loss that the model returns. So the balance loss is both added to that loss and
attached to the activations (`RouterState.attach`), where it takes effect only if it gets no gradient the first way.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainerCallback

from mhc.errors import UsageError
from mhc.integrations.transformers.stock_routers import StockRouters
from mhc.nn import Router, aux_loss, discard_balance, update_balance
from mhc.nn.router_state import LossScale, RouterState
from mhc.nn.step import attach_losses


class BalanceCallback(TrainerCallback):
    """Backpropagates the routers' losses, and moves their biases once for each optimiser step.

    Each forward's loss counts once, whoever computes the training loss, and even if they add `mhc.aux_loss` too.
    If the trainer uses the model's own loss, a micro-batch weighs as it does there. Otherwise all weigh the same.
    A stock family's routers are balanced in that family's way.

    add_loss: turn this off to move only the biases, as when your own loss has `mhc.aux_loss` with another factor.
    """

    def __init__(self, add_loss: bool = True) -> None:
        self.add_loss = add_loss
        self._stock: StockRouters | None = None
        self._routers: Any = nn.ModuleList()
        self._optimizer: Any = None
        self._done, self._planned = 0, 1  # this step's micro-batches

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **kwargs: Any) -> None:
        self._routers = nn.ModuleList(module for module in model.modules() if isinstance(module, Router))
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # from under PEFT
        self._stock = (StockRouters(model) or None) if isinstance(inner, PreTrainedModel) else None
        if not (self._routers or self._stock):
            raise UsageError(
                f"this {type(model).__name__} has no mhc.MoE or other router to balance: see upcycle_model"
            )
        if self.add_loss and args.n_gpu > 1:
            raise UsageError("DataParallel's replicas lose the routers' losses and load: launch with torchrun")
        if self.add_loss and args.fp16 and args.deepspeed:
            raise UsageError(
                "DeepSpeed keeps its fp16 loss scale from callbacks: train in bf16, or add mhc.aux_loss(model) to the "
                "loss yourself and use BalanceCallback(add_loss=False)"
            )
        discard_balance(model)
        _unhook(model)  # A run that ended in an error has left its hooks.
        self._done, self._optimizer = 0, kwargs["optimizer"]
        scale = self._scale if self.add_loss else None
        attach_losses(model, scale)
        vars(model)["balance_hooks"] = _Forward(model, self._routers, self._stock, scale).register()

    def on_step_begin(self, args: Any, state: Any, control: Any, *, train_dataloader: Any, **kwargs: Any) -> None:
        self._planned = args.gradient_accumulation_steps
        try:
            batches = len(train_dataloader)
        except TypeError:  # A stream.
            return
        self._planned = max(1, min(self._planned, batches - round((state.epoch or 0) % 1 * batches)))

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._done += 1
        self._check_nothing_left()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._done = 0
        self._check_nothing_left()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, *, model: nn.Module, **kwargs: Any) -> None:
        if getattr(kwargs["optimizer"], "step_was_skipped", False):  # fp16 overflowed.
            discard_balance(model)
            if self._stock:
                self._stock.discard()
        else:
            update_balance(model)
            if self._stock:
                self._stock.update()

    def on_train_end(self, args: Any, state: Any, control: Any, *, model: nn.Module, **kwargs: Any) -> None:
        _unhook(model)
        self._optimizer = None

    def _scale(self, one: Tensor) -> Tensor:
        """A stream may end within a step, so the last micro-batch takes the weight that the others have left."""
        last = self._optimizer.gradient_state.sync_gradients
        weight = one * (self._planned - self._done if last else 1) / self._planned
        scaler = self._optimizer.scaler
        return weight if scaler is None else scaler.scale(weight)

    def _check_nothing_left(self) -> None:
        for state in (router.state for router in self._routers) if self.add_loss else ():
            if state.loss_scale is None and (state.assigned is not None or state.waiting()):
                raise UsageError(
                    'a balance loss of scope "global", or one assigned to Router.loss, was not backpropagated: call '
                    "the whole model and have it return a dict, or add mhc.aux_loss(model) to your loss"
                )


class _Forward:
    """What happens around each training forward of the whole model."""

    def __init__(
        self, model: nn.Module, routers: nn.ModuleList, stock: StockRouters | None, scale: LossScale | None
    ) -> None:
        self.model, self.stock = model, stock
        self.routers: Any = routers
        self.state = RouterState()  # It attaches the losses that only exist once the whole forward has run.
        self.state.loss_scale = scale
        self.adds_stock_loss = False

    def register(self) -> list[Any]:
        # Lambdas, because a deep copy of the model would copy a method's object, and with it the trainer's state.
        return [
            self.model.register_forward_pre_hook(lambda *given: self.before(*given), with_kwargs=True),
            self.model.register_forward_hook(lambda *given: self.after(*given), with_kwargs=True, always_call=True),
        ]

    def trains(self, model: nn.Module) -> bool:
        return model is self.model and model.training and torch.is_grad_enabled()

    def before(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (self.stock and self.trains(model)):
            return None
        self.stock.start(kwargs.get("attention_mask"))
        # Whoever asks for the router logits, as TRL does, adds the stock loss.
        configured = self.stock.computes_loss and getattr(model.config.get_text_config(), "output_router_logits", False)
        asked = kwargs.get("output_router_logits") or configured
        self.adds_stock_loss = bool(self.state.loss_scale and self.stock.weight and not asked)
        return (args, kwargs | self.stock.forward_kwargs) if self.adds_stock_loss else None

    def after(self, model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any = None) -> None:
        if self.stock and self.trains(model):
            self.stock.stop()
        if not (self.state.loss_scale and self.trains(model) and isinstance(output, dict)):
            return
        loss = output.get("loss")
        unattached = self.adds_stock_loss or any(router.state.loss_scale is None for router in self.routers)
        carriers = [key for key, value in output.items() if unattached and _can_carry(key, value)]
        if loss is None and not carriers:
            return
        balance = aux_loss(self.routers)
        if self.stock and self.adds_stock_loss and (stock_loss := self.stock.loss(output)) is not None:
            balance = balance.to(stock_loss.device) + stock_loss
            if loss is not None and self.stock.computes_loss:
                # The class has added it: a stock one in full, whatever the accumulation; our export, by its share.
                added = _share(kwargs, loss) if getattr(model, "shares_aux_loss", False) else 1.0
                loss = loss - added * stock_loss.to(loss.device)
        for key in carriers:
            output[key], balance = self.state.attach(output[key], balance)
        if loss is not None:
            output["loss"] = loss + _share(kwargs, loss) * balance.to(loss.device)


def _can_carry(key: str, value: Any) -> bool:
    return key not in ("loss", "aux_loss") and isinstance(value, Tensor) and value.requires_grad


def _share(kwargs: dict[str, Any], loss: Tensor) -> Tensor | float:
    """Told the step's number of labels, a model gives this micro-batch's share of the loss, and Trainer sums those."""
    if (total := kwargs.get("num_items_in_batch")) is None:
        return 1.0
    shifted = kwargs.get("shift_labels")
    labels = kwargs["labels"][..., 1:] if shifted is None else shifted
    return ((labels != -100).sum() / total).to(loss.device).clamp(min=1e-20)  # Compiled, 0 means "not added".


def _unhook(model: nn.Module) -> None:
    attach_losses(model, None)
    for hook in vars(model).pop("balance_hooks", ()):
        hook.remove()
