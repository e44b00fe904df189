"""A whole report: open, compare, draw and write. Jinja escapes all text; only what was drawn here is markup."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from plotly.offline import get_plotlyjs

from fasthp import __version__
from fasthp.errors import InputError
from fasthp.io.files import atomic_output, format_size
from fasthp.io.inputs import Fields
from fasthp.io.picture import shows_sky
from fasthp.io.source import MapInfo, require_values
from fasthp.io.times import find_steps, format_time
from fasthp.progress import Progress
from fasthp.report import charts
from fasthp.report.charts import Layer, globe
from fasthp.report.comparison import MOST_DRAWN, Comparison, KeptStep, compare
from fasthp.report.destinations import check_outputs
from fasthp.report.figures import Figures, field_figures, hides_worst_region, input_figures, plain, result_figures
from fasthp.report.opening import open_both
from fasthp.report.pairing import Pairing, pair_up
from fasthp.report.pictures import LAYERS, draw, palettes
from fasthp.report.spectra import spectra
from fasthp.report.views import CLOSE_UP_PIXELS, Extent, View, Views, find_extent


def write_report(
    data: Any,
    result: Any,
    output: str | Path,
    *,
    json_path: str | Path | None = None,
    nest: bool | None = None,
    field: Fields = None,
    hdu: int | None = None,
    select: Mapping[str, object] | None = None,
    multiorder_nside: int | None = None,
    mask: Any = None,
    time: Any = None,
    fill_gaps: bool = False,
    device: str | torch.device | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Figures:
    """Compare `result` with the original `data`, write one offline HTML page, and return its figures.

    `data` and the keywords that choose from it are those of `fit_field`. `result` is a `Field`; the path of a model,
    a compressed file or a map; an xarray object; or a HEALPix array in the ordering of `data`. `time` picks the step
    of a series that the maps and spectra show.
    """
    check_outputs(output, json_path, overwrite=overwrite, inputs=[data, result, mask])
    asked = {"nest": nest, "field": field, "hdu": hdu, "select": select, "multiorder_nside": multiorder_nside}
    truth, opened = open_both(data, result, asked | {"mask": mask}, device)
    pair = pair_up(truth, opened.held, fill_gaps=fill_gaps)
    info, held = pair.truth.info, opened.held.info
    step = _shown_step(info, time)
    require_values(pair.truth)
    window = find_extent(pair.truth.at(step))
    with ExitStack() as files:
        comparison = compare(pair, step, window, files, progress=progress)
        fields = _fields(info, comparison, step, window, progress)
        of_input = input_figures(data, info, comparison)
        whole = mask is None and (len(info.columns), info.steps, info.npix) == (
            len(held.columns),
            held.steps,
            held.npix,
        )
        figures = plain(
            {
                "fasthp": __version__,
                "input": of_input,
                "result": result_figures(result, opened, of_input, comparison, whole=whole),
                "shown_time": info.times and format_time(info.times.values[step], info.times),
                "notes": _notes(pair, fields, model=opened.kind == "model" and not fill_gaps),
                "fields": fields,
            }
        )
        page = render_page(figures, comparison.kept, Views(info.grid, window, shows_sky(info)))
    with ExitStack() as outputs:
        outputs.enter_context(atomic_output(output)).write_text(page, "utf-8")
        if json_path is not None:
            outputs.enter_context(atomic_output(json_path)).write_text(json.dumps(figures, indent=1) + "\n", "utf-8")
    return figures


def _shown_step(info: MapInfo, time: Any) -> int:
    if time is None:
        return 0
    if info.times is None:
        raise InputError("the input is one map, not a series: leave out --time")
    return find_steps(time, info.times)[0]


def _fields(info: MapInfo, comparison: Comparison, step: int, window: Extent, progress: bool) -> dict[str, Figures]:
    if not any(tally.errors.pixels for tally in comparison.tallies):
        raise InputError("the result has no value where the input has one (--fill-gaps scores a model in its gaps)")
    fields: dict[str, Figures] = {}
    with Progress("spectra", len(comparison.kept) * info.npix, shown=progress) as bar:
        for place, (column, tally) in enumerate(zip(info.columns, comparison.tallies, strict=True)):
            name = f"{column.name} ({place})" if column.name in fields else column.name
            fields[name] = field_figures(column, tally, info, window)
            if place < len(comparison.kept):
                spectrum = spectra(comparison.kept[place], tally.by_step[step])
                hiding = {"hides_worst_region": hides_worst_region(fields[name])}
                fields[name]["spectrum"] = spectrum and spectrum | hiding
                bar.advance(info.npix)
    return fields


def _notes(pair: Pairing, fields: dict[str, Figures], *, model: bool) -> list[str]:
    notes = list(pair.notes)
    if lacking := sum(figures["missing_in_result"] for figures in fields.values()):
        hint = "; --fill-gaps scores the model in its gaps too" if model else ""
        notes.append(f"the result lacks {lacking:,} of the input's values, which no figure counts{hint}")
    if hidden := [name for name, figures in fields.items() if hides_worst_region(figures)]:
        notes.append(
            f"RMSE, PSNR and spectra follow the strongest regions of {', '.join(hidden)}: see the worst region"
        )
    if len(fields) > MOST_DRAWN:
        notes.append(f"only the first {MOST_DRAWN} fields have maps, charts and spectra: choose others with --field")
    return notes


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
