import torch

from mhc.models import Transformer

IDS = torch.randint(31, (2, 9), generator=torch.Generator().manual_seed(0))
MODERN = {"kv_heads": 2, "qk_norm": True, "dense_layers": 1, "tie_embeddings": True}


def stirred(**options):
    """A small model in which no norm, connection or bias is at its start."""
    torch.manual_seed(0)
    model = Transformer(31, 16, 2, 4, **{"num_experts": 4, "hidden_dim": 8, "quant": "none", "init_std": 0.2} | options)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.randn_like(tensor)
    return model
