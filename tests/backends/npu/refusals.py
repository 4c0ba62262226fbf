"""Run on the mock device: prints, as JSON, each action's error, or null if the device took it."""

import json

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401


def on_npu(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to("npu")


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
    "an op without a kernel": lambda: torch.special.airy_ai(on_npu(2)),
    "connect": lambda: dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1),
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
