"""The settings of a model that mhc exported."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

DEFAULTS: dict[str, Any] = {
    "vocab_size": 257,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,  # the training length
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
    "use_cache": True,
    "use_mhc_kernels": None,  # None uses mhc's fused kernels where it is installed
    # Attention
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "qk_norm": False,
    "rope_base": 10_000.0,
    # Connections
    "connection": "mhc",  # or "residual", "hc", "identity", "lite"
    "streams": 4,
    "sinkhorn_iters": 20,
    "single_pass": False,
    "learned_reduce": False,
    "stream_dtype": None,
    # Feed-forward layers: first the dense ones, then those that route by token id, then the rest
    "dense_layers": 0,
    "hash_layers": 0,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "shared_experts": 0,
    "swiglu_limit": None,
    "quant": "int8",  # how a token is rounded for the routed experts
    "expert_quant": "none",  # how the operands of their matmuls are
    # Routing
    "score": "softmax",
    "select": {"name": "top-k"},
    "renormalize": True,
    "routed_scale": 1.0,
    "capacity_factor": None,
    "drop_by": "position",
    "drop_in_eval": False,
    "output_router_logits": False,  # also adds the balance loss to the loss
    "router_aux_loss_coef": 1e-3,
}


class MhcConfig(PreTrainedConfig):
    model_type = "mhc"
    keys_to_ignore_at_inference: ClassVar = ["cache", "past_key_values", "aux_loss", "router_logits"]

    def __init__(self, **kwargs: Any) -> None:
        own = {name: kwargs.pop(name, default) for name, default in DEFAULTS.items()}
        super().__init__(**kwargs)
        for name, value in own.items():
            setattr(self, name, value)
