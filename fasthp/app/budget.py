"""The settings that the page may give, those that it starts with, and what they cost."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch

from fasthp.app.maps import Opened, held_step
from fasthp.errors import InputError
from fasthp.fitting.plan import Design, make_plan
from fasthp.fitting.settings import Settings, finest_level, flag
from fasthp.io.source import Source
from fasthp.models.file import bytes_beside_tensors, verbatim_bytes
from fasthp.sphere.grids import Healpix, LatLon, Scattered
from fasthp.sphere.levels import HealpixLevels

Options = dict[str, Any]  # keywords of `fit_field` or of `compress_map`

HOLDOUT = 0.05
MOST_HELD_OUT_PIXELS = 1 << 20  # in a larger map, filling so many holes would keep the first picture waiting
DEFAULT_BITS = 4  # a value, where no grid is half as fine as the map's own
SWEPT_BITS = 0.5, 1.0, 2.0, 4.0
# None of these is a path.
_TYPES: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("model", "preset", "max_size", "precision"), str),
    **dict.fromkeys(("nside_grid", "grid_rows", "width", "depth", "epochs", "seed"), int),
    **dict.fromkeys(("holdout", "lr"), float),
}


def read_options(form: Mapping[str, object]) -> Options:
    """Return the settings in the page's form, less the empty ones."""
    options: Options = {}
    for name, text in ((name, str(value).strip()) for name, value in form.items()):
        if name not in _TYPES:
            raise InputError(f"the app has no setting {name}")
        try:
            options |= {name: _TYPES[name](text)} if text else {}
        except ValueError:
            kind = "a whole number" if _TYPES[name] is int else "a number"
            raise InputError(f"{flag(name)} takes {kind}, not {text!r}") from None
    return options


def grid_menus(source: Source) -> dict[str, list[int]]:
    """Return, under the name of its setting, ever coarser grids than the map's own."""
    menus = {}
    for model in "healpix", "equirect":
        with suppress(InputError):
            level = finest_level(source, Settings(model=model))
            if isinstance(level, HealpixLevels):
                menus["nside_grid"] = [1 << power for power in range((level.nsides[-1] - 1).bit_length())][::-1][:6]
            else:
                rows = (round((level.shapes[-1][0] - 1) / factor) + 1 for factor in (1.5, 2, 3, 4, 6, 8))
                menus["grid_rows"] = sorted({count for count in rows if count >= 3}, reverse=True)
    return menus


def default_options(opened: Opened, menus: Mapping[str, list[int]], device: torch.device) -> Options:
    """On its own grid a map is exact at once. One that is half as fine has something to learn."""
    grid = opened.info.grid
    options: Options = {"holdout": HOLDOUT} if grid.size <= MOST_HELD_OUT_PIXELS else {}
    if isinstance(grid, Scattered):
        return options
    if isinstance(grid, Healpix) and menus.get("nside_grid"):
        return options | {"nside_grid": menus["nside_grid"][0]}
    if isinstance(grid, LatLon) and len(menus.get("grid_rows", ())) > 1:
        return options | {"grid_rows": menus["grid_rows"][1]}
    return next(iter(within_bits(opened, options, [DEFAULT_BITS], device)), options)


def within_bits(opened: Opened, options: Options, bits: Iterable[float], device: torch.device) -> list[Options]:
    """Return the options with a size of so many bits a value, for each size that some model is small enough for."""
    assert opened.original is not None
    possible = []
    for each in bits:
        sized: Options = options | {"max_size": f"{float(f'{each * opened.counts.sum() / 8000:.3g}'):g}kB"}
        with suppress(InputError):
            make_plan(opened.original, Settings(**sized, device=device))
            possible.append(sized)
    return possible


def cost(source: Source, options: Options, device: torch.device) -> dict[str, Any]:
    """Return what the plan says of the model. The size of its masks is judged by the first step."""
    plan = make_plan(source, Settings(**options, device=device))
    shape = plan.method.architecture
    first, steps = held_step(source, 0), source.info.steps
    run_ends, has_gaps = steps * int(first.run_ends.sum()), (first.counts < source.info.npix).any()
    masks = 1 if plan.info.axes and not has_gaps else steps * len(plan.info.columns)
    size = Design(plan.method, plan.precision, plan.models).stored_bytes
    size += bytes_beside_tensors(plan.info, shape, plan.meanings, masks, run_ends + 2 * masks)
    return {
        "parameters": plan.models * shape.parameters,
        "bytes": size + verbatim_bytes(plan.verbatim.values(), plan.info),
        "lines": [*shape.lines(), f"precision: {plan.precision}"],
        "exact": plan.lossless,
    }
