"""Tiny random transformers models, and ways to compare them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import mhc.integrations.transformers  # noqa: F401

VOCAB, DIM = 64, 32
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": DIM,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DENSE = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
VISION_WIDTHS = ("hidden_size", "out_hidden_size", "intermediate_size", "projection_intermediate_size")
LATENT_MOE = {
    "intermediate_size": 48,
    "moe_intermediate_size": 24,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 2,
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim", "index_head_dim"), 16),
    "index_n_heads": 2,
    "index_topk": 16,
    "swiglu_limit": 0.7,
    "mlp_layer_types": ["dense", "sparse"],
}
FAMILIES = {
    "hy_v4": LATENT_MOE | {"qk_rope_head_dim": 8, "hc_magnitude": 1.5},
    "glm5_next_text": LATENT_MOE | {"linear_head_dim": 16, "linear_num_heads": 2, "index_kpool": 2},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mixtral": DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": DENSE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "olmoe": {"intermediate_size": 48, "num_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v4": {
        "moe_intermediate_size": 24,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 8,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_topk": 4,
        "sliding_window": 8,
        "swiglu_limit": 0.7,  # Low enough to clamp.
        "layer_types": ["sliding_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
    },
}


def config(family, **changes):
    return AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, DENSE) | changes)


def model(family, **changes):
    """The same model on every call, in eval mode, with no bias or hash table left at zero."""
    torch.manual_seed(0)
    if family == "glm5_next":  # It comes only with its vision tower.
        text = config("glm5_next_text", layer_types=["linear_attention", "full_attention"], **changes).to_dict()
        vision = {"depth": 1, "num_heads": 2} | dict.fromkeys(VISION_WIDTHS, DIM)
        built = AutoModelForImageTextToText.from_config(
            AutoConfig.for_model(family, text_config=text, vision_config=vision)
        )
    else:
        built = AutoModelForCausalLM.from_config(config(family, **changes))
    with torch.no_grad():
        for name, tensor in built.state_dict().items():
            if name.endswith("proj_bias"):
                tensor.normal_(std=0.3)
            elif name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, :2])
    return built.eval()


def tokens(batch=2, length=10):
    return torch.randint(2, VOCAB, (batch, length), generator=torch.Generator().manual_seed(1))


def logits_and_gradients(model):
    model.zero_grad()
    out = model(tokens(), labels=tokens(), use_cache=False)
    out.loss.backward()
    return out.logits, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def disturb(model):
    """Move the added connections away from their start, as training would."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "_hc." in name:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def kept_bytes(model, run):
    """The bytes, other than parameters, that autograd keeps from `run()`."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run()
    parameters = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in parameters)
