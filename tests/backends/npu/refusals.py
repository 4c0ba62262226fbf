"""Run on the mock device: prints, as JSON, each action's error, or null if the device took it."""

import json
import os

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401


def on_npu(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to("npu")


def ids():
    return on_npu(2, dtype=torch.int64)


def scaled_step():
    weight = on_npu(2)
    weight.grad, optimizer = on_npu(2), torch.optim.AdamW([weight], fused=True)
    optimizer.grad_scale, optimizer.found_inf = on_npu(), on_npu()  # as a GradScaler sets them
    optimizer.step()


def connect():
    os.environ["HCCL_CONNECT_TIMEOUT"] = "600"
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)


def reset():
    torch.npu.reset_peak_memory_stats(torch.device("npu", 0))


ACTIONS = {
    "reset before the start": reset,
    "copy to the device": lambda: on_npu(2),
    "reset after the start": reset,
    "a third device": lambda: torch.npu.set_device(2),
    "add a host scalar": lambda: on_npu(2) + torch.tensor(1.0),
    "add a host tensor": lambda: on_npu(2) + torch.ones(2),
    "add into a host scalar": lambda: torch.tensor(1.0).add_(on_npu()),
    "stack with a host scalar": lambda: torch.stack([on_npu(), torch.tensor(1.0)]),
    "index by a host tensor": lambda: on_npu(2)[torch.tensor([0])],
    "index a host tensor": lambda: torch.ones(2)[on_npu(1, dtype=torch.int64)],
    "a host generator": lambda: on_npu(2).normal_(generator=torch.Generator()),
    "fp64": lambda: on_npu(2).double(),
    "cast to fp8": lambda: on_npu(2).to(torch.float8_e4m3fn),
    "cast from fp8": lambda: on_npu(2, dtype=torch.int8).view(torch.float8_e4m3fn).float(),
    "sort integers": lambda: on_npu(2, dtype=torch.int64).argsort(),
    "sum up bools": lambda: on_npu(2, dtype=torch.bool).cumsum(0),
    "sum up int32 into int64": lambda: on_npu(2, dtype=torch.int32).cumsum(0),
    "sum up in int32": lambda: on_npu(2, dtype=torch.bool).cumsum(0, dtype=torch.int32),
    "scatter int64": lambda: ids().scatter_(0, ids(), ids()),
    "scatter int32": lambda: ids().int().scatter_(0, ids(), ids().int()),
    "count in int64": lambda: ids().scatter_add(0, ids(), ids()),
    "fill int64": lambda: ids().masked_fill(ids() > 0, 0),
    "divide int64": lambda: ids() // 2,
    "search": lambda: torch.searchsorted(on_npu(2), on_npu(2)),
    "a running maximum": lambda: on_npu(2).cummax(0),
    "find runs": lambda: ids().unique_consecutive(),
    "leave a loss scale to fused AdamW": scaled_step,
    "an op without a kernel": lambda: torch.special.airy_ai(on_npu(2)),
    "connect": connect,
    "reduce on the device": lambda: dist.all_reduce(on_npu(2)),
    "gather objects": lambda: dist.all_gather_object([None], "text"),
    "reduce a host tensor": lambda: dist.all_reduce(torch.ones(2)),
    "send a host tensor": lambda: dist.all_to_all_single(on_npu(2), torch.ones(2)),
    "reduce a strided tensor": lambda: dist.all_reduce(on_npu(2, 3).T),
    "reduce uint32": lambda: dist.all_reduce(on_npu(2, dtype=torch.uint32)),
}


def outcome(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)
    return None


if __name__ == "__main__":
    print(json.dumps({name: outcome(action) for name, action in ACTIONS.items()}))
