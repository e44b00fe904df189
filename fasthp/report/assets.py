"""What the pages of the report and of the app are both made with. Jinja escapes all text."""

import math
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib import colormaps

from fasthp.io.files import format_size

SCRIPTS = "basics.js", "projection.js", "panel.js", "viewer.js"  # in the order that a page loads them
PALETTES = "viridis", "RdBu_r", "PRGn"


@cache
def asset(name: str, package: str = "fasthp.report") -> str:
    if name == "plotly.js":
        from plotly.offline import get_plotlyjs

        return get_plotlyjs()
    return files(package).joinpath(name).read_text("utf-8")


@cache
def page_template(package: str) -> jinja2.Template:
    """Return the package's page.html."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": format_number, "size": format_size, "count": "{:,.0f}".format, "plain": plain}
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False}
    palettes = {name: colormaps[name](np.arange(256), bytes=True)[:, :3].tolist() for name in PALETTES}
    shared = {"asset": asset, "scripts": SCRIPTS, "palettes": palettes}
    return environment.from_string(asset("page.html", package), shared)


def format_number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"


def plain(value: Any) -> Any:
    """Return lists for arrays, None for what is not finite, and text that UTF-8 can hold."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "fi":
        return np.where(np.isfinite(value), value.astype(object), np.array(None)).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {plain(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value
