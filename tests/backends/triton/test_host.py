import os

import pytest
import torch

import mhc
from tests.backends.triton.host import hosted

tl = pytest.importorskip("triton.language")


def test_hosting_leaves_triton_as_it_was():
    def state():
        return os.environ.get("TRITON_INTERPRET"), tl.load, tl.core.reduce, tl.tensor.__init__, tl.tensor.__add__

    before = state()
    with hosted() as device, mhc.use_backend("triton"):
        mhc.ops.sinkhorn(torch.eye(2, device=device), 1)
    assert mhc.backends.used() == {"sinkhorn": "triton"}
    assert state() == before
