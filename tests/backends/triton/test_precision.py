"""The first-use check sees a projection that has lost the lower half of its weight."""

import pytest
import torch

from mhc.backends import selfcheck
from mhc.backends import triton as backend
from mhc.backends.interface import Call


@pytest.mark.parametrize(("op", "function", "place"), [("read_streams", "read", 1), ("write_read", "write_read", 5)])
def test_a_weight_in_bf16_is_caught(device, monkeypatch, op, function, place):
    def rounded(*args):
        return right(*args[:place], args[place].bfloat16().float(), *args[place + 1 :])

    call, right = Call(op, torch.device(device), torch.bfloat16, 5, 32, 2, "hc"), getattr(backend, function)
    monkeypatch.setattr(selfcheck, "CPU_TOKENS", 5)
    assert backend.fault(call) is None
    monkeypatch.setattr(backend, function, rounded)
    assert "its projection is off by 0.00" in selfcheck.fault(backend, call)
