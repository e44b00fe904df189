"""Fast neural fields on the sphere."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fasthp.errors import InputError, Stopped

if TYPE_CHECKING:
    from fasthp.codec.maps import compress_map, decompress_map
    from fasthp.field import Field, load_field
    from fasthp.fitting.fit import fit_field
    from fasthp.models.grid_modules import EquirectGrid, HealpixGrid, get_interp_weights
    from fasthp.report.writing import write_report

__version__ = "0.3.0"
__all__ = [
    "EquirectGrid",
    "Field",
    "HealpixGrid",
    "InputError",
    "Stopped",
    "compress_map",
    "decompress_map",
    "fit_field",
    "get_interp_weights",
    "load_field",
    "write_report",
]

# Imported on first use, so that a command's --help does not wait for torch.
_HOMES = {
    "fit_field": "fitting.fit",
    "compress_map": "codec.maps",
    "decompress_map": "codec.maps",
    "write_report": "report.writing",
    "Field": "field",
    "load_field": "field",
    "EquirectGrid": "models.grid_modules",
    "HealpixGrid": "models.grid_modules",
    "get_interp_weights": "models.grid_modules",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fasthp' has no attribute {name!r}")
    return getattr(import_module(f"fasthp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
