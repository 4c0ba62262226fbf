"""Compile, for GPUs that are not here, the launches that the back end really makes. Prints one JSON line for each.

    python -m tests.backends.triton.compiling [--all] [--only REGEX] [--targets sm_90 ...]

The back end runs on meta tensors, under a driver that names a target, and each launch stops after compiling. So
Triton specialises every argument as it would on that GPU. TRITON_INTERPRET must not be set.
"""

import argparse
import importlib
import json
import pkgutil
import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from mhc.backends import triton as backend
from mhc.backends.interface import KINDS, Bins, Mixing, part_sizes

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
TOKENS = 8192


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def fp32(*shape):
    return empty(torch.float32, *shape)


def connection(dtype, dim, n=4, kind="mhc"):
    x, sizes, mixing = empty(dtype, TOKENS, n, dim), part_sizes(kind, n), Mixing(kind)
    inputs = x, fp32(sum(sizes), n * dim), fp32(sum(sizes)), fp32(len(sizes))
    h, post, res, *saved = backend.read(*inputs, mixing)
    backend.write_backward(backend.write(x, h, post, res), h, post)
    backend.read_backward(*inputs, *saved, h, post, None, x, mixing)


def apart(dtype, dim):
    """A read and a write that are not linked; the branch is in bf16 whatever the streams are."""
    x, y = empty(dtype, TOKENS, 4, dim), empty(torch.bfloat16, TOKENS, dim)
    inputs = x, fp32(24, 4 * dim), fp32(24), fp32(3)
    h, post, res, *saved = backend.read(*inputs, Mixing())
    backend.write_backward(backend.write(x, y, post, res), y, post)
    backend.mix_backward(x, x, res)
    backend.read_backward(*inputs, *saved, h, post, res, None, Mixing())


def sinkhorn(n):
    logits = fp32(TOKENS, n, n)
    backend.sinkhorn_backward(backend.sinkhorn(logits, 20, 1e-6), logits, 20, 1e-6)


def dispatch(dtype, dim, quant, smoothing=0, capacity=None, dequantize=False, k=8):
    scale, offset = (
        (fp32(1), fp32(1)) if quant == "int8-static" else (fp32(smoothing, dim) if smoothing else None, None)
    )
    x, expert_idx = empty(dtype, TOKENS, dim), empty(torch.int32, TOKENS, k)
    backend.dispatch(x, expert_idx, Bins(64, 0, 64, capacity), quant, scale, offset, dequantize)


def experts(dtype, dim, limit=None, k=8):
    rows, dest = empty(dtype, TOKENS * k, dim), empty(torch.int32, TOKENS, k)
    backend.combine_backward(backend.combine(rows, dest, fp32(TOKENS, k)), rows, dest, fp32(TOKENS, k))
    pre = empty(dtype, TOKENS * k, 2 * dim)
    backend.swiglu_backward(backend.swiglu(pre, limit), pre, fp32(TOKENS * k), limit)


def cases(everything):
    """Name, function, arguments, and the targets of the quick run."""
    bf16, every = torch.bfloat16, tuple(TARGETS)
    yield "connection n=4 bf16", connection, (bf16, 4096), every
    yield "sinkhorn n=4", sinkhorn, (4,), every
    yield "dispatch fp8 bf16", dispatch, (bf16, 4096, "fp8"), every
    yield "dispatch int8 smoothed bf16", dispatch, (bf16, 4096, "int8", 64, 1000), ("sm_90",)
    yield "dispatch int8-static bf16", dispatch, (bf16, 4096, "int8-static"), ("sm_90",)
    yield "experts bf16", experts, (bf16, 4096, 7.0), every
    if not everything:
        return
    for name, dtype in DTYPES.items():
        for dim in (1, 64, 1000, 4096):  # Triton treats 1 as a constant, and vectorises only at multiples of 16.
            yield f"connection n=4 {name} dim={dim}", connection, (dtype, dim), every
            yield f"experts {name} dim={dim}", experts, (dtype, dim), every
            yield f"dispatch int8 dequantised {name} dim={dim}", dispatch, (dtype, dim, "int8", 0, None, True), every
        yield f"apart n=4 {name}", apart, (dtype, 4096), every
        for n in (2, 3, 8, 16):
            yield f"connection n={n} {name}", connection, (dtype, 4096, n), every
        for mode in [("none", 0, 1), ("int8", 1), ("int8", 64), ("int8-static",), ("fp8", 0, None, True, 1)]:
            yield f"dispatch {mode} {name}", dispatch, (dtype, 4096, *mode), every
    for n, kind in [*((4, kind) for kind in KINDS[1:]), (2, "lite"), (6, "lite"), (16, "identity")]:
        yield f"connection n={n} {kind}", connection, (bf16, 4096, n, kind), every
    for n in (1, 3, 16):
        yield f"sinkhorn n={n}", sinkhorn, (n,), every


def jitted():
    """Every Triton function of the back end, by name."""
    names = (f"{backend.__name__}.{module.name}" for module in pkgutil.iter_modules(backend.__path__))
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    return {value.__name__: value for value in values if isinstance(value, triton.JITFunction)}


def callers_of(name, functions):
    return [f for other, f in functions.items() if other != name and re.search(rf"[^\w.]{name}\(", f.src)]


def left_out_of_cache_keys():
    """Pairs of a function and one that it calls, where an edit to the second leaves the first's cache key alone."""
    functions, blind = jitted(), []
    for callee, function in functions.items():
        callers = callers_of(callee, functions)
        before, source = [f.cache_key for f in callers], function.src
        function._unsafe_update_src(source + "    pass\n")
        for caller, key in zip(callers, before, strict=True):
            caller.hash = None
            if caller.cache_key == key:
                blind.append([caller.__name__, callee])
        function._unsafe_update_src(source)
        for caller in callers:
            caller.hash = None
    return blind


def resources(compiled):
    """Registers, and bytes of stack (which is where they spill), for each thread; bytes of shared memory."""
    found = {"shared": compiled.metadata.shared}
    if "cubin" in compiled.asm:
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        numbers = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
        found |= {"registers": numbers["REG"], "spilled": numbers["STACK"] + numbers["LOCAL"]}
        found |= {word: word in compiled.asm["ptx"] for word in ("tf32", "atom.", "fma.rn.f16")}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every dtype, kind and mode, and more sizes")
    parser.add_argument("--only", default="", help="the cases whose names match")
    parser.add_argument("--targets", nargs="+", default=list(TARGETS), choices=list(TARGETS))
    options, compiled, seen, run = parser.parse_args(), [], set(), triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **settings):
        compiled.append(run(kernel, *args, grid=grid, warmup=True, **settings))

    triton.JITFunction.run = compile_only
    for target in options.targets:
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_device=lambda target=target: target,
                get_current_target=lambda target=target: TARGETS[target],
                get_current_stream=lambda device: None,
            )
        )
        for case, function, arguments, targets in cases(options.all):
            if (options.all or target in targets) and re.search(options.only, case):
                function(*arguments)
            while compiled:
                kernel = compiled.pop(0)
                if kernel.hash not in seen:
                    seen.add(kernel.hash)
                    line = {"target": target, "case": case, "kernel": kernel.name, **resources(kernel)}
                    print(json.dumps(line), flush=True)
    functions = jitted()
    kernels = [name for name in functions if not callers_of(name, functions)]
    summary = {"functions": list(functions), "kernels": kernels, "left_out_of_cache_keys": left_out_of_cache_keys()}
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
