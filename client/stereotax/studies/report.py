"""Renders studies' summaries and figures as self-contained HTML."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import cache
from io import BytesIO
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from stereotax.studies.findings import Figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DPI = 192
_CSS_PIXELS_PER_INCH = 108


class Image(NamedTuple):
    caption: str
    png: str
    """Base64-encoded."""
    width: int
    """In CSS pixels."""


class Section(NamedTuple):
    summary: Mapping[str, Any]
    images: list[Image]
    description: str


def build_section(summary: Mapping[str, Any], figures: Figures, description: str) -> Section:
    images = [_render_image(figures[name], caption) for name, caption in figures.captions.items()]
    return Section(summary, images, description)


def render_page(
    title: str, model: str, sections: Sequence[Section], missing: Mapping[str, str] | None = None
) -> str:
    """Render a complete HTML document. `missing` maps each omitted study to the reason."""
    template = _get_template_environment().get_template("page.html")
    return template.render(title=title, model=model, sections=sections, missing=missing)


def render_fragment(sections: Sequence[Section], missing: Mapping[str, str] | None = None) -> str:
    """Render an HTML fragment for a notebook. Its CSS is scoped to the fragment."""
    return (
        _get_template_environment()
        .get_template("studies.html")
        .render(sections=sections, missing=missing)
    )


def _render_image(figure: "Figure", caption: str) -> Image:
    figure.savefig(file := BytesIO(), format="png", dpi=_DPI, metadata={"Software": None})
    width = round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH)
    return Image(caption, b64encode(file.getvalue()).decode(), width)


@cache
def _get_template_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("stereotax.studies"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_value": _format_value,
        "format_layer_ranges": _format_layer_ranges,
    }
    return environment


def _format_value(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        text = f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value + 0:.3g}"
        return text.replace("-", "−")
    if isinstance(value, list):
        return ", ".join(
            f"({_format_value(item)})" if isinstance(item, list | dict) else _format_value(item)
            for item in value
        )
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_format_value(item)}" for key, item in value.items())
    return str(value)


def _format_layer_ranges(layers: Sequence[int]) -> str:
    """Format ascending `layers` as ranges, such as `11–18, 20–24`."""
    runs = [
        [layer for _, layer in run]
        for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    ]
    return ", ".join(f"{run[0]}–{run[-1]}" if run[1:] else str(run[0]) for run in runs)
