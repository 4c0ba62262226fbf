"""A mock of `torch_npu.npu`, written from its source: which calls start the runtime, and which need it started."""

import functools
import os
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch
from torch.amp.grad_scaler import OptState

COUNT = 2


class Stream:
    """All work is done at once, so there is never anything to wait for."""

    queued = True

    def wait_stream(self, stream): ...

    def wait_event(self, event): ...

    def synchronize(self): ...

    def record_event(self, event=None):
        return event or torch.cpu.Event()


class GradScaler(torch.amp.GradScaler):
    """The vendor's unscales without fp64, and has one more entry in its state."""

    def unscale_(self, optimizer):
        found = self._unscale_grads_(optimizer, self._scale.reciprocal(), torch.zeros_like(self._scale), False)
        self._per_optimizer_states[id(optimizer)].update(found_inf_per_device=found, stage=OptState.UNSCALED)

    def state_dict(self):
        return super().state_dict() | {"dynamic": True}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.dynamic = state["dynamic"]


class Runtime(ModuleType):
    def __init__(self, device_type):
        super().__init__("torch_npu.npu")
        self.device_type, self.started_in, self.chosen = device_type, None, []
        self.current, self.queue_ended_by = Stream(), None
        self.amp = SimpleNamespace(GradScaler=functools.partial(GradScaler, device_type))

    def init(self):
        if self._is_in_bad_fork():
            raise RuntimeError("Cannot re-initialize NPU in forked subprocess")
        self.started_in = os.getpid()

    _lazy_init = init

    def is_initialized(self):
        return self.started_in == os.getpid()

    def _is_in_bad_fork(self):
        return self.started_in not in (None, os.getpid())

    def _index(self, device):
        if device is None:
            return self.current_device()
        if not isinstance(device, int):
            if torch.device(device).type != self.device_type:
                raise ValueError(f"Expected a npu device, but got: {device}")
            device = torch.device(device).index or 0
        if device not in range(COUNT):
            raise RuntimeError(f"there is no NPU {device}")
        return device

    @contextmanager
    def launching(self):
        """Around each operator. At level 2 the queue's thread checks the arguments, and a refusal ends that thread."""
        self.init()
        if self.queue_ended_by:
            raise RuntimeError(f"the task queue has ended: {self.queue_ended_by}")
        try:
            yield
        except RuntimeError as error:
            if os.environ.get("TASK_QUEUE_ENABLE") == "2" and self.current.queued:
                self.queue_ended_by = error
            raise

    # These leave the runtime as it is.

    def is_available(self):
        return True

    def device_count(self):
        return COUNT

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_device_name(self, device=None):
        return f"Mock Ascend {self._index(device)}"

    def manual_seed(self, seed): ...

    def manual_seed_all(self, seed): ...

    def empty_cache(self): ...

    def max_memory_allocated(self, device=None):
        return 2**20 * (1 + self._index(device)) if self.is_initialized() else 0

    def reset_peak_memory_stats(self, device=None):
        index = self._index(device)
        if not self.is_initialized():
            raise RuntimeError(f"Invalid device argument {index}: did you call init?")

    # These start it.

    def set_device(self, device):
        self.chosen.append(self._index(device))
        self.init()

    def current_device(self):
        self.init()
        return 0  # Torch's device for Python back ends has one index, so every mock tensor says npu:0.

    def is_bf16_supported(self, including_emulation=False):
        self.init()
        return True

    def synchronize(self, device=None):
        with self.launching():
            self._index(device)

    def get_rng_state(self, device=None):
        self.init()
        return torch.get_rng_state()  # Mock tensors draw from the CPU's generator.

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def current_stream(self, device=None):
        self.init()
        return self.current

    def Stream(self, device=None, priority=0):
        self._index(device)
        self.init()
        return Stream()

    def SyncLaunchStream(self, device=None, priority=0):
        stream = self.Stream(device)
        stream.queued = False
        return stream

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def device(self, device):
        self._index(device)
        yield

    Event = torch.cpu.Event
