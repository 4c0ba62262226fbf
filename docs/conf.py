"""Sphinx settings for `make docs`. The source folder is the repository, so links work as they do in a clone."""

import re
import shutil

project = html_title = "mhc"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "build", "runs"]
html_theme = "furo"
html_show_copyright = False
html_copy_source = False

myst_heading_anchors = 6
# A broken link or import fails the build. Prose that is not strict reStructuredText, or an unknown language, does not.
suppress_warnings = ["docutils", "misc.highlighting_failure"]
default_role = "code"
add_module_names = False
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_use_ivar = True


def add_navigation(app, page, source):
    """The sidebar has the README's table of pages, under the same headings."""
    if page == root_doc:
        for caption, links in re.findall(r"(?m)^\| \*\*(.+?)\*\* \|.*\n((?:\| \[.*\n)+)", source[0]):
            pages = "\n".join(re.findall(r"(?m)^\| \[.*?\]\((.*?)\)", links))
            source[0] += f"\n```{{toctree}}\n:caption: {caption}\n:hidden:\n\n{pages}\n```\n"


def add_front_page(app, error):
    if not error:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def as_restructured_text(app, kind, name, target, options, lines):
    """Our docstrings describe an argument on a line `name: ...`, which may go on indented. Make each a paragraph."""

    def paragraph(match):
        return f"\n**{match[1]}**: {' '.join(match[2].split())}\n"

    text = re.sub(r"(?m)^([a-z_]\w*(?:, \w+)*): (.*(?:\n +\S.*)*)", paragraph, "\n".join(lines))
    text = re.sub(r"(?m)^(\S.*[^:\n])\n\n(?= {4}\S)", r"\1\n\n::\n\n", text)  # An indented block is code.
    lines[:] = re.sub(r"`([\w.]+)`(?=\w)", r"`\1`\\ ", text).split("\n")  # As in: two `Router`s.


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", as_restructured_text, priority=0)
    app.connect("build-finished", add_front_page)
