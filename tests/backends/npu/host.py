"""A pretend Ascend machine: the vendor's schemas, with CPU stand-ins behind them, under the real adapter."""

import functools
import sys
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from unittest import mock

import numpy as np
import pytest
import torch

from mhc.backends import choice
from mhc.backends.npu import vendor
from tests.backends.npu import standin_mhc, standin_moe, wheel
from tests.backends.npu.arrays import need

SOC_VERSIONS = {"a2": 220, "a3": 253, "950": 260, "310p": 200}
OLDER, NEWER, EVERY = ("a2", "a3"), ("950",), ("a2", "a3", "950")

# Each operator of torch_npu: its stand-in, and the chips that have a kernel for it.
NATIVE = {
    "npu_mhc_sinkhorn": (standin_mhc.sinkhorn, NEWER),
    "npu_mhc_sinkhorn_backward": (standin_mhc.sinkhorn_backward, NEWER),
    "npu_mhc_pre": (standin_mhc.pre, NEWER),
    "npu_mhc_pre_backward": (standin_mhc.pre_backward, NEWER),
    "npu_mhc_post": (standin_mhc.post, NEWER),
    "npu_mhc_post_backward": (standin_mhc.post_backward, NEWER),
    "npu_moe_init_routing_quant": (standin_moe.init_routing_quant, EVERY),
    "npu_moe_init_routing_v2": (standin_moe.init_routing_v2, EVERY),
    "npu_moe_token_unpermute": (standin_moe.token_unpermute, OLDER),
    "npu_moe_token_unpermute_grad": (standin_moe.token_unpermute_grad, OLDER),
    "npu_moe_finalize_routing": (standin_moe.finalize_routing, EVERY),
    "npu_swiglu": (standin_moe.swiglu, EVERY),
    "npu_swiglu_backward": (standin_moe.swiglu_backward, EVERY),
    "npu_grouped_matmul": (standin_moe.grouped_matmul, EVERY),
}

# omni_training_custom_ops is on no package index, so these schemas are written from its documents and callers.
OMNI = {
    "npu_sinkhorn": (
        standin_mhc.omni_sinkhorn,
        "(Tensor x, *, int out_flag=0, float eps=1e-6, int num_iters=20) -> (Tensor, Tensor, Tensor)",
    ),
    "npu_sinkhorn_grad": (
        standin_mhc.omni_sinkhorn_grad,
        "(Tensor grad_output, Tensor norm_out, Tensor sum_out) -> Tensor",
    ),
    "npu_manifold_constrained_hyper_connection_pre": (
        standin_mhc.pre,
        "(Tensor x, Tensor phi, Tensor alpha, Tensor bias, *, Tensor? gamma=None, int out_flag=0, "
        "float norm_eps=1e-6, float hc_eps=1e-6) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    ),
    "npu_manifold_constrained_hyper_connection_pre_grad": (
        standin_mhc.pre_backward,
        "(Tensor x, Tensor phi, Tensor alpha, Tensor dh_in, Tensor dh_post, Tensor dh_res, Tensor inv_rms, "
        "Tensor h_mix, Tensor h_pre, Tensor h_post, *, Tensor? gamma=None, float hc_eps=1e-6, "
        "Tensor? grad_x_post=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    ),
    "npu_ai_infra_manifold_constrained_hyper_connection_post": (
        standin_mhc.post,
        "(Tensor x, Tensor h_res, Tensor h_out, Tensor h_post) -> Tensor",
    ),
    "npu_ai_infra_mhc_post_grad": (
        standin_mhc.post_backward,
        "(Tensor grad_output, Tensor x, Tensor h_res, Tensor h_out, Tensor h_post) -> (Tensor, Tensor, Tensor, Tensor)",
    ),
}


def real_npu():
    return hasattr(torch, "npu") and torch.npu.is_available()


@contextmanager
def hosted(chip):
    """Yield the device on which the npu back end runs as on this chip: a real one if there is one, else "cpu"."""
    if real_npu():
        if (vendor.platform().chip == "950") != (chip == "950"):
            pytest.skip(f"this machine's chip is an {vendor.platform().chip}")
        yield "npu"
    else:
        with simulated(chip):
            yield "cpu"


@contextmanager
def simulated(chip, *, cann=None, without=(), replaced=None, device_type="cpu"):
    """Within the block, CPU tensors count as an NPU's. Yields a list that gets each (name, args, keywords, results).

    `without` names operators and packages that this installation lacks; `replaced` maps operators to other kernels.
    """
    if hasattr(torch.ops.npu, "npu_prefetch"):
        pytest.skip("the real torch_npu has registered the operators already")
    cann = cann or ("9.1.0" if chip == "950" else "9.0.0")
    calls, kernels = [], {name: kernel for name, (kernel, _) in (NATIVE | OMNI).items()}
    kernels["npu_moe_init_routing_v2"] = functools.partial(standin_moe.init_routing_v2, old_cann=cann < "9")
    kernels |= replaced or {}

    def run(name, chips, *args, **keywords):
        need(chip in chips, f"the {chip} has no kernel for {name}")
        with np.errstate(all="ignore"):
            results = kernels[name](*args, **keywords)
        calls.append((name, args, keywords, results))
        return results

    operators = {"npu": {name: (wheel.schemas()[name], chips) for name, (_, chips) in NATIVE.items()}}
    if "omni_training_custom_ops" not in without:
        operators["custom"] = {name: (name + schema, OLDER) for name, (_, schema) in OMNI.items()}
    with ExitStack() as stack:
        for namespace, entries in operators.items():
            library = stack.enter_context(torch.library._scoped_library(namespace, "FRAGMENT"))
            for name in entries.keys() - set(without):
                library.define(entries[name][0])
                library.impl(name, functools.partial(run, name, entries[name][1]), "CPU")
        for name, module in _modules(chip, cann).items():
            if name.partition(".")[0] not in without and name not in sys.modules:
                sys.modules[name] = module
                stack.callback(sys.modules.pop, name)
        stack.enter_context(mock.patch.object(vendor, "DEVICE_TYPE", device_type))
        stack.enter_context(mock.patch.dict(choice.BY_DEVICE, {device_type: "npu"}))
        stack.enter_context(fresh_process())
        yield calls


@contextmanager
def fresh_process():
    """Within the block, nothing has been found, checked or warned of yet; afterwards, all is as before."""
    caches = vendor._attempt, vendor.platform
    for cache in caches:
        cache.cache_clear()
    try:
        with mock.patch.multiple(choice, _faults={}, _warned=set()):
            yield
    finally:
        for cache in caches:
            cache.cache_clear()


def _modules(chip, cann):
    names = "torch_npu", "torch_npu.npu", "torch_npu.npu._backends", "torch_npu.npu.utils", "omni_training_custom_ops"
    modules = {name: module_from_spec(ModuleSpec(name, None)) for name in names}
    modules["torch_npu.npu._backends"].get_soc_version = lambda: SOC_VERSIONS[chip]
    modules["torch_npu.npu.utils"].get_cann_version = lambda module="CANN": cann
    return modules


LACKS = set()


def refuses(call, chip):
    """The calls, among those of the contract suite's sizes, that the vendor's documents rule out."""
    if call.op in ("sinkhorn", "read_streams", "write_streams") and call.streams not in (4, 6, 8):
        return True
    if call.op in ("read_streams", "write_streams"):
        half = call.dtype in (torch.float16, torch.bfloat16)
        return not half or call.dim < 512 or call.dim % 64 != 0 or call.kind != "mhc"
    if call.op == "dispatch":
        return call.quant == "fp8" or (call.bins.capacity is not None and not 1 <= call.bins.capacity <= call.tokens)
    return call.clamped
