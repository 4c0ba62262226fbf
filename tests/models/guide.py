"""The code of docs/extending.md, as the module `ideas` that a reader would save it as."""

import importlib
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

TEXT = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
MLA = {"_target_": "ideas.MLA", "latent": 8, "rotary_dim": 4}
GATED = {"_target_": "ideas.GatedResidual", "rank": 4}


@contextmanager
def as_module(folder):
    (folder / "ideas.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("ideas")
    del sys.modules["ideas"]
