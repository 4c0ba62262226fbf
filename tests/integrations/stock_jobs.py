"""One balancing step of a stock model, in one process or on each rank."""

import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from mhc.integrations.transformers.stock_routers import StockRouters
from tests.integrations import survey


def biases(model):
    return {name: tensor for name, tensor in model.state_dict().items() if name.endswith(survey.SELECTION_BIASES)}


def step(model, routers, micro_batches):
    for ids in micro_batches:
        with routers.recording():
            output = model(ids, use_cache=False)
        output.logits.sum().backward()
    routers.update()


def buffer():
    model = survey.model("deepseek_v3")
    step(model, StockRouters(model), [survey.tokens().chunk(2)[dist.get_rank()]])
    return biases(model)


def sharded_parameter():
    model = survey.model("ernie4_5_moe")
    routers = StockRouters(model)
    for module in (*model.model.layers, model):
        fully_shard(module)
    step(model, routers, [survey.tokens().chunk(2)[dist.get_rank()]])
    return {name: bias.full_tensor() for name, bias in biases(model).items()}
