import pytest


@pytest.fixture(autouse=True)
def _no_kernels_to_build(monkeypatch):
    """These tests are about files, and their odd shapes would each need a kernel of their own."""
    monkeypatch.setenv("MHC_BACKEND", "portable")
