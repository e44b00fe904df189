"""The HTML page. Jinja escapes all text; only what plotly and this package drew is marked as markup."""

import math
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from fasthp.evaluation.report import charts
from fasthp.evaluation.report.comparison import KeptStep
from fasthp.evaluation.report.globe import Layer, globe
from fasthp.evaluation.report.pictures import LAYERS, draw, palettes
from fasthp.evaluation.report.views import CLOSE_UP_PIXELS, View, Views
from fasthp.io.inputs import format_size


def render_page(figures: dict[str, Any], kept: Sequence[KeptStep], views: Views) -> str:
    """Draw the report's `figures`, with maps of the first fields from `kept`."""
    sections: list[dict[str, Any]] = []
    layers: list[Layer] = []
    mesh = views.pixels_at(*views.mesh)
    for (name, field), step in zip(figures["fields"].items(), kept, strict=False):
        sections.append(
            {"name": name, "field": field, "maps": _pictures(step, views.overview)} | _close_up(step, views)
        )
        colours = palettes(step.at(views.overview.pixels))
        layers += map(Layer, (f"{name}: {layer.lower()}" for layer in LAYERS), colours, step.at(mesh))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": format_number, "size": format_size, "count": "{:,.0f}".format}
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    drawn = {"sections": sections, "globe": globe(views, layers), "charts": charts, "plotly": get_plotlyjs()}
    return template.render(report=figures, sky=views.sky, **drawn)


def format_number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"


def _pictures(step: KeptStep, view: View) -> list[tuple[str, str]]:
    layers = step.at(view.pixels)
    return list(zip(LAYERS, map(partial(draw, view), layers, palettes(layers)), strict=True))


def _close_up(step: KeptStep, views: Views) -> dict[str, Any]:
    if not views.hides_pixels or step.worst is None:
        return {"close_up": None}
    theta, phi = views.grid.centres(np.array([step.worst]))
    lon, lat = math.degrees(phi[0]), 90 - math.degrees(theta[0])
    place = {"lon": lon, "lat": lat, "width": CLOSE_UP_PIXELS * views.window.pixel}
    return {"close_up": place | {"maps": _pictures(step, views.close_up(lon, lat))}}
