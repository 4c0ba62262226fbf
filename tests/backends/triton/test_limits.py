import sys

import pytest
import torch

import mhc
from mhc.backends import UnavailableError
from mhc.backends import triton as backend
from mhc.backends.interface import OPS, Call

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.fixture
def unloaded():
    backend._load.cache_clear()
    yield
    backend._load.cache_clear()


@pytest.mark.parametrize("op", OPS)
def test_what_it_takes(op):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert backend.limit(Call(op, GPU, dtype, tokens=0, dim=1, streams=16, experts=1023, out_dim=3)) is None


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (Call("swiglu", GPU, torch.float64, 1), "not torch.float64"),
        (Call("swiglu", torch.device("meta"), torch.float32, 1), "not meta"),
        (Call("sinkhorn", GPU, torch.float32, 1, streams=17), "at most 16 streams"),
        (Call("grouped_mm", GPU, torch.bfloat16, 1, experts=1024), "at most 1023 experts"),
        (Call("quantized_mm", GPU, torch.bfloat16, 1, 133145, quant="int8"), "at most 133144 int8 products"),
    ],
)
def test_what_it_refuses(call, reason):
    assert reason in backend.limit(call)


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with mhc.use_backend("triton"), pytest.raises(UnavailableError, match="TRITON_INTERPRET=1"):
        mhc.ops.sinkhorn(torch.eye(2))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert backend.limit(Call("sinkhorn", CPU, torch.float32, 1, streams=2)) is None


def test_an_old_gpu_is_refused(monkeypatch, unloaded):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(UnavailableError, match=r"8\.0 or later, and cuda:0 has 7\.5"):
        backend.load(Call("swiglu", GPU, torch.float16, 1))


def test_a_missing_triton_names_the_extra(monkeypatch, unloaded):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with pytest.raises(UnavailableError, match=r"\.\[triton\]"):
        backend.load(Call("swiglu", GPU, torch.float16, 1))
