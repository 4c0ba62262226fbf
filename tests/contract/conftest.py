"""One suite for every back end. Each test names the back end, and proves that it was the one that ran."""

import importlib
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import pytest

import mhc
from mhc.backends import choice
from tests.compare import TOLERANCE, assert_near, forward_backward


@dataclass
class Backend:
    name: str
    device: str

    @contextmanager
    def running(self, *ops):
        """The block runs these ops here. A call beyond an accelerator's stated limits skips the test."""
        if not set(ops) & set(choice.module(self.name).OPS):
            pytest.skip(f"{self.name} has none of {ops}")
        mhc.backends.clear_used()
        try:
            with mhc.use_backend(self.name):
                yield
        except mhc.backends.UnavailableError as error:
            if self.name in ("portable", "cpu") or "cannot run this" not in str(error):
                raise
            pytest.skip(str(error))
        for op in ops:
            assert mhc.backends.used()[op] == (self.name if op in choice.module(self.name).OPS else "portable")

    def matches(self, ops, function, formula, *inputs):
        """Outputs and gradients equal the formula's in float64, as nearly as the narrowest input allows."""
        with self.running(*ops):
            got = forward_backward(function, *(x.to(self.device) for x in inputs))
        want = forward_backward(formula, *(x.double() if x.is_floating_point() else x for x in inputs))
        assert_near(got, want, max(TOLERANCE.get(x.dtype, 0) for x in inputs))
        return got


@pytest.fixture(scope="module", params=["portable", "cpu", "triton", "npu-950", "npu-a2"])
def backend(request):
    name, *chip = request.param.split("-")
    if name in ("portable", "cpu"):
        host = nullcontext("cpu")
    else:
        host = importlib.import_module(f"tests.backends.{name}.host").hosted(*chip)
    with host as device:
        yield Backend(name, device)
