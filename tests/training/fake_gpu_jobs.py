"""`mhc train` on the benchmarks' fake GPU, which needs a process of its own: `-m tests.training.fake_gpu_jobs FOLDER`.

It writes, for each job, what a step asks of the device from its batch's upload to the next one's.
"""

from benchmarks.traffic_device import Work, fake_gpu  # isort: skip

import json
import sys
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import Strategy

from tests.training import jobs

COMMON = {
    "trainer__accelerator": "cuda",
    "trainer__precision": "bf16-mixed",
    "trainer__val_check_interval": None,
    "trainer__gradient_clip_val": 0.5,  # The norm reads as 1.
    "trainer__max_time": "01:00:00:00",
    "data__micro_batch_size": 4,
    "data__seq_len": 512,  # Shorter rows of documents would only take a mask.
    "health__every": 0,
    "checkpoint__every": 0,
    "model__layers": 1,
    "model__dim": 32,
    "model__stream_dtype": "bfloat16",
}
SCHEMA = "(Tensor x) -> Tensor"
RICH = {"model__qk_norm": True, "model__kv_heads": 1, "model__shared_experts": 1, "model__recompute": True}
JOBS = {
    "adamw": {},
    "muon, documents": {"optim": "muon", "data__mask_documents": True, "model__balancer": "quantile"} | RICH,
    "chat": {"data__format": "chat"},
    "graph": {"compile": "cuda-graph", "data__mask_documents": True} | RICH,
    "graph, recomputed int8": {"compile": "cuda-graph", "checkpoint_blocks": True, "model__expert_quant": "int8"},
}
SYNCS = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "tensor": lambda x: torch.tensor([1.0, 2.0], device=x.device),
    "pageable": lambda x: x.copy_(torch.ones(4), non_blocking=True),
    "blocking": lambda x: torch.ones(4).pin_memory().to(x.device),
    "within an op": torch.library.custom_op("mhc::reads", lambda x: x + x[0].item(), mutates_args=(), schema=SCHEMA),
}


class Enough(Exception):
    pass


class SecondStep(Callback):
    def __init__(self, device):
        self.device = device

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            self.device.work.clear()
        elif trainer.global_step == 2:
            self.work = list(self.device.work)
            raise Enough


def runtime(device):
    """What Lightning and the trainer ask of CUDA besides ops."""

    @contextmanager
    def capture(*_, **__):
        device.work.append(Work("begin capture"))
        with patch("torch.cuda.is_current_stream_capturing", lambda: True):
            yield
        device.work.append(Work("end capture"))

    stream = SimpleNamespace(wait_stream=lambda other: None)
    stack, nothing = ExitStack(), lambda *_, **__: None
    functions = {
        "graph": capture,
        "CUDAGraph": lambda: SimpleNamespace(replay=nothing),
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "max_memory_allocated": lambda _: 0,
        "manual_seed": nothing,
        "synchronize": lambda *_: device.work.append(Work("synchronize", syncs=1)),
    }
    stack.enter_context(patch.multiple(torch.cuda, **functions))
    stack.enter_context(patch.object(Strategy, "teardown", nothing))  # It would bring the weights back to the host.
    accelerator = {"is_available": lambda *_: True, "parse_devices": lambda *_: [0], "setup_device": nothing}
    stack.enter_context(patch.multiple(CUDAAccelerator, **accelerator, setup=nothing))
    return stack


if __name__ == "__main__":
    folder, seen = Path(sys.argv[1]), {}
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # A real weight cannot take fake data.
    turns = ([{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}."}] for n in range(2000))
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": messages}) for messages in turns))
    JOBS["chat"]["data__path"] = folder / "chats.jsonl"
    for name, changes in JOBS.items():
        with fake_gpu() as device, runtime(device), suppress(Enough):
            jobs.job(folder / name, step := SecondStep(device), **COMMON | changes)
        seen[name] = [item._asdict() for item in step.work]
    seen["syncs"] = {}
    for name, sync in SYNCS.items():
        with fake_gpu() as device:
            sync(torch.ones(4, device="cuda"))
        seen["syncs"][name] = [item._asdict() for item in device.work]
    (folder / "seen.json").write_text(json.dumps(seen))
