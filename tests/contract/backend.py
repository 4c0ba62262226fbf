"""A back end under test, held to its host's statement of what it refuses."""

import importlib
import importlib.util
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import pytest

import mhc
from mhc.backends import choice, interface
from tests.compare import TOLERANCE, assert_near, forward_backward
from tests.skips import STATED_REFUSAL


@contextmanager
def hosted(name, *chip):
    """`tests/backends/NAME/host.py` gives `hosted(*chip)`, `LACKS` and `refuses(call, *chip)`.

    A back end without that file runs on the CPU, has every op, and refuses nothing.
    """
    path = f"tests.backends.{name}.host"
    if name == "portable" or importlib.util.find_spec(path) is None:
        yield Backend(name, "cpu", set(), lambda call: False)
        return
    host = importlib.import_module(path)
    with host.hosted(*chip) if hasattr(host, "hosted") else nullcontext("cpu") as device:
        yield Backend(name, device, host.LACKS, lambda call: host.refuses(call, *chip))


@dataclass
class Backend:
    name: str
    device: str
    lacks: set[str]
    refuses: Callable[[interface.Call], bool]

    @contextmanager
    def running(self, *ops):
        """The block runs these ops here. A stated refusal skips the test; any other, or a missing one, fails it."""
        module, calls = choice.module(self.name), []
        assert set(interface.OPS) - set(module.OPS) == self.lacks
        if set(ops) <= self.lacks:
            pytest.skip(f"{STATED_REFUSAL}: {self.name} has none of {ops}")
        limit, refusal = getattr(module, "limit", None), None  # The portable path has none.
        mhc.backends.clear_used()
        with mock.patch.object(module, "limit", lambda call: calls.append(call) or limit(call), create=True):
            try:
                with mhc.use_backend(self.name):
                    yield
            except mhc.backends.UnavailableError as error:
                if not (calls and self.refuses(calls.pop())):
                    raise
                refusal = error
        assert [call for call in calls if self.refuses(call)] == [], "it took calls that it is stated to refuse"
        if refusal:
            pytest.skip(f"{STATED_REFUSAL}: {refusal}")
        for op in ops:
            assert mhc.backends.used()[op] == ("portable" if op in self.lacks else self.name)

    def matches(self, ops, function, formula, *inputs):
        """Outputs and gradients equal the formula's in float64, as nearly as the narrowest input allows."""
        with self.running(*ops):
            got = forward_backward(function, *(x.to(self.device) for x in inputs))
        want = forward_backward(formula, *(x.double() if x.is_floating_point() else x for x in inputs))
        assert_near(got, want, max(TOLERANCE.get(x.dtype, 0) for x in inputs))
        return got
