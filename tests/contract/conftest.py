"""One suite for every back end. Each test names the back end, and proves that it was the one that ran."""

import pytest

from tests.contract.backend import hosted


@pytest.fixture(scope="module", params=["portable", "cpu", "triton", "npu-950", "npu-a2"])
def backend(request):
    with hosted(*request.param.split("-")) as backend:
        yield backend
