"""The site that `make docs` builds."""

import importlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mhc

ROOT = Path(__file__).parents[1]
INTERNAL = {"mhc.adapters", "mhc.config"}
pytestmark = pytest.mark.slow


def make_docs(folder, out):
    """Run the Makefile's own command."""
    (command,) = re.findall(r"\$\(BIN\)/python (-m sphinx .*) build/docs$", (ROOT / "Makefile").read_text(), re.M)
    return subprocess.run([sys.executable, *shlex.split(command), out], cwd=folder, capture_output=True, text=True)


def test_the_site_has_every_page_and_every_public_name(tmp_path):
    result = make_docs(ROOT, tmp_path)
    assert result.returncode == 0, result.stderr
    front = (tmp_path / "index.html").read_text("utf-8")
    navigation = front[front.index('class="sidebar-tree"') : front.index("</aside>")]
    assert [page for page in ROOT.glob("docs/*.md") if f'"docs/{page.stem}.html"' not in navigation] == []

    reference = (tmp_path / "docs/api.html").read_text("utf-8")
    packages = {f"mhc.{file.parent.name}" for file in ROOT.glob("mhc/*/__init__.py")} - INTERNAL
    for package in [*packages, "mhc.integrations.transformers"]:
        module = importlib.import_module(package)
        names = [name for name in getattr(module, "__all__", []) if callable(getattr(module, name))]
        assert [name for name in names if f'id="{package}.{name}"' not in reference] == [], package
    names = [name for name in mhc.__all__ if callable(getattr(mhc, name))]
    assert [name for name in names if not re.search(rf'id="mhc[\w.]*\.{name}"', reference)] == []
    assert "The tokens of files, folders or globs" in reference


def test_a_broken_link_fails_the_build(tmp_path):
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/conf.py", tmp_path / "docs")
    (tmp_path / "README.md").write_text("# Front\n\n[good](docs/page.md#a-heading)\n")
    (tmp_path / "docs/page.md").write_text(
        "# Page\n\n## A heading\n\n[a](no-page.md) [b](../README.md#no-heading) [c](../no-file.py) ![d](no-image.png)\n"
    )
    result = make_docs(tmp_path, tmp_path / "build")
    assert result.returncode != 0
    assert set(re.findall(r"no-\w+|a-heading", result.stderr)) == {"no-page", "no-heading", "no-file", "no-image"}
