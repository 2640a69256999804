"""A builder for a self-contained HTML page of headings, paragraphs, tables and figures."""

import base64
import contextlib
import io
import math
import os
import textwrap
import tomllib
import warnings
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd

import tevol
from tevol.io.output_files import validate_output_path, write_text

# Every page starts with this text, by which `validate_page_path` recognizes it.
_HTML_PREFIX = '<!doctype html>\n<html lang="en" data-generator="tevol">'
_PAGE_RC_PARAMS: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "tevol",
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}
_PAGE_PANEL_INCHES = 3.3


class Page:
    """A sequence of content blocks that the template page.html renders in order.

    The text of every block is escaped, so none of it is interpreted as HTML.
    """

    def __init__(self, title: str) -> None:
        self.title = title
        self._blocks: list[tuple[str, Any]] = []  # (block type, content)
        self._script_bundle: dict[str, Any] | None = None

    def add_heading(self, text: str) -> None:
        self._blocks.append(("heading", text))

    def add_paragraphs(self, *paragraphs: str) -> None:
        self._blocks += [("text", paragraph) for paragraph in paragraphs]

    def add_warnings(self, *paragraphs: str) -> None:
        self._blocks += [("warning", paragraph) for paragraph in paragraphs]

    @contextlib.contextmanager
    def capture_warnings(self) -> Iterator[None]:
        """Record the warnings of the `with` block, and add each distinct message to the page."""
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as records:
            yield
        self.add_warnings(*dict.fromkeys(str(record.message) for record in records or []))

    def append_page(self, other: "Page") -> None:
        """Append the blocks of `other`, but not its title or script."""
        self._blocks += other._blocks

    def add_table(self, table: pd.DataFrame, highlight_mask: Sequence[bool] = ()) -> None:
        """Add `table` without its index, and shade the rows where `highlight_mask` is true."""
        rows = zip(table.to_numpy().tolist(), highlight_mask or [False] * len(table), strict=True)
        self._blocks.append(("table", {"columns": list(table.columns), "rows": list(rows)}))

    def add_view_placeholder(self, name: str) -> None:
        """Add an empty element with the id `name`, which the page's script fills."""
        self._blocks.append(("view", name))

    def set_script(self, libraries: Sequence[str], script: str, data: dict[str, Any]) -> None:
        """Embed the JavaScript sources `libraries` and `script`, and `data` as JSON.

        The sources are not escaped, so all user-supplied text must go in `data`.
        """
        self._script_bundle = {"libraries": libraries, "script": script, "data": data}

    @contextlib.contextmanager
    def add_panels(
        self,
        titles: Sequence[str],
        caption: str,
        column_count: int = 3,
        full_width: bool = False,
        **subplot_options: Any,
    ) -> Iterator[list[Any]]:
        """Yield one Matplotlib axes for each of `titles`, then add their figure as an SVG image.

        A figure with one column is narrower than the page, unless `full_width` is true.
        """
        # These imports are slow, and the interactive report has no Matplotlib figure.
        from matplotlib.figure import Figure
        from matplotlib.layout_engine import ConstrainedLayoutEngine

        with matplotlib.rc_context(_PAGE_RC_PARAMS):
            column_count = min(column_count, len(titles))
            row_count = math.ceil(len(titles) / column_count)
            width = _PAGE_PANEL_INCHES * (1.6 if column_count == 1 and not full_width else 3)
            figure = Figure((width, 0.9 * _PAGE_PANEL_INCHES * row_count), layout="constrained")
            axes = [
                figure.add_subplot(row_count, column_count, index + 1, **subplot_options)
                for index in range(len(titles))
            ]
            yield axes
            for ax, title in zip(axes, titles, strict=True):
                wrapped_title = textwrap.fill(title, 120 // max(column_count, 2))
                # An explicit y disables automatic title positioning, which is slow.
                ax.set_title(wrapped_title, parse_math=False, y=1)
            # If `savefig` computed the layout, it would draw the figure twice.
            ConstrainedLayoutEngine().execute(figure)
            figure.set_layout_engine(None)
            svg_buffer = io.BytesIO()
            figure.savefig(svg_buffer, format="svg", dpi=150, metadata={"Date": None})
        encoded_svg = base64.b64encode(svg_buffer.getvalue()).decode()
        self._blocks.append(("figure", {"svg": encoded_svg, "caption": caption, "titles": titles}))

    def write_html(self, path: Path) -> None:
        """Render the page and write it to `path`."""
        template_source = (
            resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        )
        template = jinja2.Template(
            template_source, autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        html = template.render(
            title=self.title,
            blocks=self._blocks,
            script_bundle=self._script_bundle,
            version=tevol.__version__,
        )
        write_text(f"{_HTML_PREFIX}\n{html}", path)


def validate_page_path(path: Path, *, force: bool) -> None:
    """Raise InputError unless an HTML page may be written to `path`.

    An empty file, or a page that tevol generated, may be replaced without `force`.
    """
    is_replaceable = False
    if os.path.isfile(path):
        with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
            is_replaceable = file.read(len(_HTML_PREFIX)) in ("", _HTML_PREFIX)
    validate_output_path(path, force=force or is_replaceable)


def read_commentary(package: str, topic: str) -> list[str]:
    """Read the paragraphs under the key `topic` in the commentary.toml of `package`."""
    toml_text = resources.files(package).joinpath("commentary.toml").read_text(encoding="utf-8")
    return str(tomllib.loads(toml_text)[topic]).split("\n\n")
