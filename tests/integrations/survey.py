"""A small model of nearly any causal-LM family, made by shrinking whichever sizes its default config has."""

import re

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# Wrappers whose text model is a family of its own here, models that need more than token ids, and some dense ones
# whose sizes the patterns do not reach.
LEFT_OUT = {"dots3_note", "gemma3n", "gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody"}
LEFT_OUT |= {"blt", "cohere_compass_text", "reformer", "xmod", "zamba"}
FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - LEFT_OUT)
SELECTION_BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")
VOCAB, EXPERTS = 96, 8
SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCAB,
    r"hidden_size|d_model|n_embd|n_embed|embedding_size|emb_dim|word_embed_proj_dim|embedding_dim": 32,
    r"num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers": 4,
    r"num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads|num_key_value_heads": 2,
    r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|d_inner|dff": 32,
    r"(swa_|global_|v_|swa_v_|index_|linear_|linear_key_|linear_value_)?head_dim|kv_channels|.*lora_rank": 16,
    r"qk_(nope|rope)_head_dim|rotary_dim": 8,
    r"(moe_)?num_(local_)?experts|n_routed_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|index_n_heads|o_groups|zero_expert_num": 2,
    r"linear_num_(key_|value_)?heads|swa_num_.*heads|mamba_n_heads": 4,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|mamba_n_groups|n_groups": 1,
    r"mamba_d_state|ssm_state_size|state_size|(mamba_)?chunk_size|hidden_size_per_layer_input": 8,
    r"pad_token_id": 0,
    r"bos_token_id": 1,
    r"eos_token_id": 2,
}
HEADS = {"head_dim": 16, "num_key_value_heads": 2}
LATENT = {"qk_rope_head_dim": 8, "head_dim": 8}
ROUTED = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
# What the patterns above do not reach, and the switches that give a family its experts.
SPECIAL = {
    "axk1": LATENT,
    "bailing_hybrid": ROUTED,
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": EXPERTS, "moe_top_k": 2, "moe_loss_weight": 0.05},
    },
    "deepseek_v2": ROUTED | LATENT,
    "deepseek_v3": LATENT,
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": ROUTED | {"n_routed_experts": EXPERTS, "n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 32},
    "gemma4_text": {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hunyuan_v1_dense": HEADS,
    "hunyuan_v1_moe": HEADS | {"moe_topk": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": LATENT,
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 24},
    "ministral": HEADS,
    "nemotron": HEADS,
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "youtu": LATENT,
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def small_config(config_class, special):
    default = config_class()
    changes = {}
    for key, value in vars(default).items():
        if isinstance(value, PreTrainedConfig):
            changes[key] = special.get(key) or small_config(type(value), SPECIAL.get(value.model_type, {})).to_dict()
        elif isinstance(value, int) and not isinstance(value, bool):
            changes[key] = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
    changes = {key: value for key, value in changes.items() if value is not None}
    return config_class(**changes | special)


def config(family, **changes):
    return small_config(CONFIG_MAPPING[family], SPECIAL.get(family, {}) | changes)


def model(family, **changes):
    """The same fp32 model on every call, in eval mode. No weight is zero, so that every path carries something."""
    with torch.device("meta"):
        size = sum(p.numel() for p in AutoModelForCausalLM.from_config(config(family, **changes)).parameters())
    assert size < 2e7, f"{size:,} parameters"
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(config(family, **changes), dtype=torch.float32)
    with torch.no_grad():
        for parameter in built.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return built.eval()


def cases(*quick):
    """Every family; all but these are slow."""
    return [pytest.param(family, marks=() if family in quick else pytest.mark.slow) for family in FAMILIES]


def tokens(batch=2, length=12, seed=1):
    return torch.randint(3, VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))
