import sys

import pytest


@pytest.fixture(autouse=True)
def _no_kernels_to_build(monkeypatch):
    """These tests are about files, and their odd shapes would each need a kernel of their own."""
    monkeypatch.setenv("MHC_BACKEND", "portable")


@pytest.fixture(autouse=True, scope="module")
def _own_module_cache(tmp_path_factory):
    """Where transformers copies an export's code to. The package that it imports from there remembers its folder."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]

    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("modules"))
        patch.setenv("HF_MODULES_CACHE", folder)
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder)
        patch.setattr(sys, "path", [folder, *sys.path])
        forget()
        yield
        forget()
