"""A whole report: open, compare, draw and write."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from fasthp import __version__
from fasthp.errors import InputError
from fasthp.io.files import atomic_output
from fasthp.io.inputs import AxisValues, Fields
from fasthp.io.source import MapInfo, require_values
from fasthp.io.times import find_steps, format_time
from fasthp.models.pairs import find_pairs
from fasthp.progress import Progress
from fasthp.report import charts
from fasthp.report.assets import page_template, plain
from fasthp.report.comparison import Comparison, KeptStep, compare
from fasthp.report.destinations import check_outputs
from fasthp.report.figures import (
    Figures,
    axis_figures,
    field_figures,
    hides_worst_region,
    input_figures,
    result_figures,
)
from fasthp.report.opening import open_both
from fasthp.report.pairing import Pairing, pair_up
from fasthp.report.rasters import SAMPLES, Raster, page_maps
from fasthp.report.spectra import polarised_spectra, spectra
from fasthp.report.views import Extent, Locator

_MOST_NAMED = 6  # fields, in a note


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
    axis: AxisValues | None = None,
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
    truth, opened = open_both(data, result, asked | {"axis": axis, "mask": mask}, device)
    pair = pair_up(truth, opened.held, fill_gaps=fill_gaps)
    info, held = pair.truth.info, opened.held.info
    step = _shown_step(info, time)
    require_values(pair.truth)
    locator = Locator(pair.truth.at(step))
    with ExitStack() as files:
        comparison = compare(pair, step, locator.window, files, progress=progress)
        fields = _fields(info, comparison, step, locator.window, progress)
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
                "notes": _notes(pair, fields, len(comparison.kept), model=opened.kind == "model" and not fill_gaps),
                "fields": fields,
                "pairs": _pairs(info, list(fields), comparison, step),
                "by_axis": axis_figures(info, comparison.tallies),
            }
        )
        page = render_page(figures, comparison.kept, locator)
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
        for place, (label, tally) in enumerate(zip(info.labels, comparison.tallies, strict=True)):
            name = f"{label} ({place})" if label in fields else label
            fields[name] = field_figures(info.columns[place], tally, info, window)
            if place in comparison.kept:
                spectrum = spectra(comparison.kept[place], tally.by_step[step])
                hiding = {"hides_worst_region": hides_worst_region(fields[name])}
                fields[name]["spectrum"] = spectrum and spectrum | hiding
                bar.advance(info.npix)
    return fields


def _pairs(info: MapInfo, names: list[str], comparison: Comparison, step: int) -> list[Figures]:
    """Return EE and BB for each Q and U that are drawn."""
    pairs = []
    for *members, kind in find_pairs(info):
        if kind != "wind" and all(member in comparison.kept for member in members):
            errors = [comparison.tallies[member].by_step[step] for member in members]
            if modes := polarised_spectra([comparison.kept[member] for member in members], errors, iau=kind == "iau"):
                pairs.append({"fields": [names[member] for member in members]} | modes)
    return pairs


def _notes(pair: Pairing, fields: dict[str, Figures], drawn: int, *, model: bool) -> list[str]:
    notes = list(pair.notes)
    if lacking := sum(figures["missing_in_result"] for figures in fields.values()):
        hint = "; --fill-gaps scores the model in its gaps too" if model else ""
        notes.append(f"the result lacks {lacking:,} of the input's values, which no figure counts{hint}")
    if hidden := [name for name, figures in fields.items() if hides_worst_region(figures)]:
        named = ", ".join(hidden[:_MOST_NAMED]) + f" and {len(hidden) - _MOST_NAMED} more" * (len(hidden) > _MOST_NAMED)
        notes.append(f"RMSE, PSNR and spectra follow the strongest regions of {named}: see the worst region")
    if drawn < len(fields):
        notes.append(
            f"{drawn} of the {len(fields):,} fields have maps and spectra: choose others with --field or --select"
        )
    return notes


def render_page(figures: Figures, kept: Mapping[int, KeptStep], locator: Locator) -> str:
    """Draw the report's `figures`, with maps of the fields in `kept`."""
    fields, whole = list(figures["fields"].items()), Raster(locator, locator.window, SAMPLES)
    maps = {fields[place][0]: page_maps(step, locator, whole, fields[place][1]["unit"]) for place, step in kept.items()}
    return page_template("fasthp.report").render(report=figures, maps=maps, charts=charts)
