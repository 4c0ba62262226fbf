"""The doctor at tiny sizes, and kernels that go wrong only there."""

import torch

from mhc.backends import cpu
from mhc.doctor.sizes import Size, Sizes
from mhc.doctor.steps import perform

CPU = torch.device("cpu")
TINY = Size(CPU, torch.float32, 70, 32)
MODEL = TINY._replace(tokens=64, seq_len=16)
SIZES = Sizes(TINY, TINY._replace(dtype=torch.bfloat16), MODEL._replace(vocab=500), MODEL, MODEL)


class InProcess:
    """A `Worker` whose steps see what a test has patched."""

    def __init__(self, device):
        self.device = device

    def perform(self, step, seconds):
        return perform(step, self.device)

    def close(self):
        pass


def spoil(monkeypatch, function, change, tokens=TINY.tokens):
    """Make a CPU kernel wrong at this many tokens or rows only, where its first use does not look."""
    right = getattr(cpu, function)

    def wrong(first, *args, **keywords):
        results = right(first, *args, **keywords)
        return change(results) if len(first) == tokens else results

    monkeypatch.setattr(cpu, function, wrong)
