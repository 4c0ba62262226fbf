"""What the ranks of test_expert_parallel.py run."""

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

from mhc.integrations.transformers import patch_model
from mhc.integrations.transformers.stock_routers import StockRouters
from mhc.parallel import shard_model
from tests.integrations import survey, tiny


def build(family, quant="none", skewed=False, peft=False):
    model = (tiny if family in tiny.FAMILIES else survey).model(family)
    if skewed:  # The later ranks' experts get no token.
        model.model.layers[0].mlp.router.bias.data[:2] += 50
    if peft:
        settings = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
        settings.init_lora_weights = False
        model = get_peft_model(model, settings)
    return patch_model(model, quant=quant)


def gradients(model, rows):
    """Of the mean of the rows' losses, with the biases that balancing then gives."""
    routers = StockRouters(model)
    for row in rows:
        with routers.recording():
            output = model(row[None], labels=row[None], use_cache=False, **routers.forward_kwargs)
        (output.loss / len(rows)).backward()
    routers.update()
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    found |= {name: bias for name, bias in model.state_dict().items() if name.endswith(survey.SELECTION_BIASES)}
    return {name: getattr(tensor, "full_tensor", tensor.clone)() for name, tensor in found.items()}


def rows(ranks):
    return torch.randint(3, tiny.VOCAB, (ranks, 10), generator=torch.Generator().manual_seed(1))


def sharded(family, model_options, layout):
    model = build(family, **model_options)
    keys = list(model.state_dict())
    shard_model(model, **layout)
    assert list(model.state_dict()) == keys
    held = [w.to_local().numel() / w.numel() for name, w in model.named_parameters() if name.endswith(".down_proj")]
    assert set(held) == {1 / max(layout["experts"], layout.get("shard", 1))}
    return gradients(model, rows(dist.get_world_size())[dist.get_rank()][None])
