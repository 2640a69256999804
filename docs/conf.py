"""Configure Sphinx. Build the documentation site with `sphinx-build docs site`."""

import re
import sys
from typing import Any

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

import tevol

project = "tevol"
author = "The tevol developers"
release = tevol.__version__

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc"]
exclude_patterns = ["**.ipynb_checkpoints"]
default_role = "literal"
smartquotes = False  # so that a quoted option can be copied into a shell

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3  # generates the same anchors as GitHub
# The site shows the tutorial's saved outputs. tests/manual executes the notebook.
nb_execution_mode = "off"

sys.modules["tevol.plot"] = tevol.plot  # autodoc imports the module by this name
# On a case-insensitive file system, this page would collide with that of `tevol.threshold`.
autosummary_filename_map = {"tevol.Threshold": "tevol.Threshold-class"}
autodoc_typehints = "none"
numpydoc_show_class_members = False

html_theme = "furo"
html_title = "tevol"
html_math_renderer = "mathml"  # browsers render it natively, so the site works offline
html_show_copyright = html_show_sourcelink = False


def _append_toctree(_app: Any, document_name: str, source: list[str]) -> None:
    """Append to an index page's `source` a hidden toctree of the pages that it links to.

    The toctree is not written in the Markdown file, because GitHub would render it as code.
    """
    if document_name.endswith("index"):
        entries = "\n".join(re.findall(r"\]\(([\w/-]+)\.(?:md|ipynb)\)", source[0]))
        source[0] += f"\n```{{toctree}}\n:hidden:\n\n{entries}\n```\n"


def _write_mathml(writer: Any, node: nodes.Element) -> None:
    """Convert the LaTeX of an inline or block math `node` to MathML, and append it to `writer`."""
    if isinstance(node, nodes.math_block):
        mathml = tex2mathml(node.astext().strip(), as_block=True)
        writer.body.append(f'<div style="overflow-x: auto; padding: 0.5em 0">{mathml}</div>')
    else:
        writer.body.append(tex2mathml(node.astext()))
    raise nodes.SkipNode


def setup(app: Any) -> None:
    """Register the MathML renderer and the toctree hook. Sphinx calls this function by name."""
    app.add_html_math_renderer("mathml", (_write_mathml, None), (_write_mathml, None))
    app.connect("source-read", _append_toctree)
