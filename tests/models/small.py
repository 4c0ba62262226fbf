import torch

import mhc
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


def saved_bytes(model, ids):
    """What the loss of these ids keeps for backward on the CPU's kernels, apart from weights."""
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with mhc.use_backend("cpu"), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.loss(ids, ids)
    for weight in model.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in saved.values())
