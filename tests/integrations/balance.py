"""What the tests of balancing under other trainers share: a model, plain SGD, and the balance loss by its formula."""

import copy

import torch

import mhc
from mhc import reference
from mhc.integrations.transformers import upcycle_model
from tests.integrations import tiny

ONE_SGD_STEP = {
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 1.0,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "report_to": "none",
    "save_strategy": "no",
}


def upcycled(weight, family="llama", scope="sequence", **changes):
    """The same model for any weight of the balance loss, with experts that differ."""
    losses = [{"name": "balance", "weight": weight, "scope": scope}]
    model = upcycle_model(tiny.model(family, **changes), 4, 2, losses=losses)
    torch.manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".mlp." in name:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def moes(model):
    return [module for module in model.modules() if isinstance(module, mhc.MoE)]


def watch(model):
    """A list that gains the ids and the mask of each forward that trains."""
    batches = []

    def note(module, args, kwargs):
        if module.training and torch.is_grad_enabled():
            given = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
            ids, mask = given["input_ids"], given.get("attention_mask")
            batches.append((ids, torch.ones_like(ids) if mask is None else mask))

    model.model.register_forward_pre_hook(note, with_kwargs=True)
    return batches


def balance_gradient(start, batches, weights):
    """The gradient of the batches' per-sequence balance losses. In eval mode, the routers compute none of their own."""
    model, terms, inputs = copy.deepcopy(start).eval(), [], {}
    for moe in moes(model):
        moe.register_forward_pre_hook(lambda moe, args: inputs.update({moe.router: args[0]}))
    for (ids, mask), weight in zip(batches, weights, strict=True):
        model(ids, attention_mask=mask)
        for router, x in inputs.items():
            for row, real in zip(x, mask.bool(), strict=True):
                chosen, _, scores = reference.route(row[real], router.weight, router.bias, 2)
                terms.append(weight * reference.balance_loss(scores, chosen) / len(x))
    return flat(torch.autograd.grad(sum(terms), list(model.parameters()), materialize_grads=True))


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gradient_added(train, make=upcycled):
    """What a balance loss of weight 1 adds to the one SGD step of `train(model)`, and the batches of that step."""
    without, model = make(0.0), make(1.0)
    batches = watch(model)
    train(without)
    train(model)
    return flat(without.parameters()) - flat(model.parameters()), batches
