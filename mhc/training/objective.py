"""The next-token loss of any model: the reference Transformer, a user's module, or one of transformers'."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mhc.errors import UsageError
from mhc.models import Transformer
from mhc.nn import MoE

# Their attention keeps within each run of `position_ids`.
PACKED_FAMILIES = ("gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")


class Objective:
    """How to call `model`. Inputs, targets and document ids are [sequences, seq_len]; a target of -100 is ignored."""

    def __init__(self, model: Any, vocab_size: int = 0, mask_documents: bool = False) -> None:
        self.model, self.vocab_size = model, vocab_size
        self.pretrained = hasattr(model, "save_pretrained") and hasattr(model, "config")
        self.has_loss = callable(getattr(model, "loss", None)) and not isinstance(model.loss, nn.Module)
        self.reference_loss = getattr(type(model), "loss", None) is Transformer.loss
        # The weight of the balance loss of transformers' own routers.
        self.router_weight = 0.0
        if self.pretrained and any(hasattr(m, "experts") and not isinstance(m, MoE) for m in model.modules()):
            self.router_weight = getattr(model.config, "router_aux_loss_coef", 0.0)
        if mask_documents:
            self._check_masking()

    def training_loss(
        self, inputs: Tensor, targets: Tensor, document_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The model's own `loss`, or else the mean cross-entropy; and a balance loss that `mhc.aux_loss` lacks."""
        if self.has_loss:
            loss = self.model.loss(inputs, targets, **self._keywords(document_ids))
            if not isinstance(loss, Tensor) or loss.ndim:
                raise UsageError(f"{self._name}.loss(ids, targets) must give a scalar tensor, not {_describe(loss)}")
            return loss, None
        routed = {"output_router_logits": True} if self.router_weight else {}
        output = self.model(inputs, **self._keywords(document_ids), **routed)
        balance = getattr(output, "aux_loss", None) if routed else None
        return self._from_logits(output, targets), None if balance is None else self.router_weight * balance

    def cross_entropy(self, inputs: Tensor, targets: Tensor, document_ids: Tensor | None = None) -> Tensor:
        """The mean in nats per token. A user's `loss` may have other terms, so it plays no part here."""
        if self.reference_loss:
            return self.model.loss(inputs, targets, **self._keywords(document_ids))
        return self._from_logits(self.model(inputs, **self._keywords(document_ids)), targets)

    @property
    def _name(self) -> str:
        return type(self.model).__name__

    def _keywords(self, document_ids: Tensor | None) -> dict[str, Any]:
        if not self.pretrained:
            return {} if document_ids is None else {"document_ids": document_ids}
        return {"use_cache": False} | ({} if document_ids is None else {"position_ids": _positions(document_ids)})

    def _from_logits(self, output: Any, targets: Tensor) -> Tensor:
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != targets.shape or logits.shape[-1] < self.vocab_size:
            raise UsageError(
                f"{self._name}.forward(ids) must give logits {[*targets.shape, self.vocab_size]}, or an object with "
                f"them as .logits, not {_describe(logits)}. A model that takes vocab_size is given the tokenizer's"
            )
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def _check_masking(self) -> None:
        if self.pretrained:
            if self.model.config.model_type not in PACKED_FAMILIES:
                raise UsageError(
                    f"data.mask_documents=true works for {', '.join(PACKED_FAMILIES)}, "
                    f"not for {self.model.config.model_type}: set it to false"
                )
            return
        for method in ("forward", "loss") if self.has_loss else ("forward",):
            if "document_ids" not in inspect.signature(getattr(self.model, method)).parameters:
                raise UsageError(
                    f"data.mask_documents=true needs {self._name}.{method} to take the keyword document_ids: "
                    "add it, or set that to false"
                )


def _positions(document_ids: Tensor) -> Tensor:
    """[B, T] -> [B, T]: each token's position in its document."""
    index = torch.arange(document_ids.shape[1], device=document_ids.device)
    starts = document_ids.diff(prepend=document_ids[:, :1]) != 0
    return index - (index * starts).cummax(1).values


def _describe(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"
