"""One HTML file that needs nothing else: no script, and its pictures inside it."""

import base64
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

import jinja2
lazy from matplotlib.figure import Figure

from lab.report.tables import Table


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"


def page(
    title: str,
    summary: str,
    warnings: Iterable[str],
    tables: Iterable[Table],
    figures: Mapping[str, Figure],
    snippet: str = "",
) -> str:
    """The first table leads, then come the figures, then the other tables."""
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return (
        jinja2.Environment(autoescape=True)
        .from_string(source)
        .render(
            title=title,
            summary=summary,
            warnings=warnings,
            tables=list(tables),
            images={caption: _data_url(figure) for caption, figure in figures.items()},
            snippet=snippet,
        )
    )
