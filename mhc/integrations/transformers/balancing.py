"""Load balancing under transformers' `Trainer`."""

from typing import Any

from torch import nn
from transformers import TrainerCallback

from mhc.errors import UsageError
from mhc.nn import MoE, aux_loss, discard_balance, update_balance


class BalanceCallback(TrainerCallback):
    """Adds the routers' losses to the model's loss, and moves their biases once for each optimiser step.

    add_loss: turn this off if a `compute_loss_func`, or a subclass of `Trainer`, adds `mhc.aux_loss(model)` itself.
    """

    def __init__(self, add_loss: bool = True) -> None:
        self.add_loss = add_loss

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: nn.Module, **kwargs: Any) -> None:
        if not any(isinstance(module, MoE) for module in model.modules()):
            raise UsageError(f"this {type(model).__name__} has no mhc.MoE to balance: see upcycle_model")
        if self.add_loss and args.n_gpu > 1:
            raise UsageError("DataParallel's replicas lose the routers' losses and load: launch with torchrun")
        discard_balance(model)
        self._unhook(model)  # A run that ended in an error has left its hook.
        if self.add_loss:
            vars(model)["balance_hook"] = model.register_forward_hook(_add_aux_loss, with_kwargs=True)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, *, model: nn.Module, **kwargs: Any) -> None:
        if getattr(kwargs["optimizer"], "step_was_skipped", False):  # fp16 overflowed.
            discard_balance(model)
        else:
            update_balance(model)

    def on_train_end(self, args: Any, state: Any, control: Any, *, model: nn.Module, **kwargs: Any) -> None:
        self._unhook(model)

    @staticmethod
    def _unhook(model: nn.Module) -> None:
        if hook := vars(model).pop("balance_hook", None):
            hook.remove()


def _add_aux_loss(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    if not model.training:
        return None
    if not isinstance(output, dict) or output.get("loss") is None:
        raise UsageError(
            "the model gave no loss for the routers' to be added to, as with label smoothing or a compute_loss_func: "
            "add mhc.aux_loss(model) in your own loss function, and use BalanceCallback(add_loss=False)"
        )
    loss, share = output["loss"], 1.0
    # Told the step's number of labels, the model gives this micro-batch's share of the loss, and Trainer sums those.
    if (total := kwargs.get("num_items_in_batch")) is not None:
        labels = kwargs["shift_labels"] if "shift_labels" in kwargs else kwargs["labels"][..., 1:]
        share = ((labels != -100).sum() / total).to(loss.device)
    output["loss"] = loss + share * aux_loss(model).to(loss.device)
    return output
