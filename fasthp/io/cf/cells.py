"""HEALPix grids as easy.gems, CF and xdggs describe them."""

import re

import numpy as np

from fasthp.errors import InputError
from fasthp.io.cf.axes import Space, is_time
from fasthp.io.cf.variables import Attributes, Group, Variable
from fasthp.io.source import check_nside, ordering_name
from fasthp.io.table import Choices, nside_of, whole_number
from fasthp.sphere.grids import Healpix

INDEX_ATTRIBUTES = {"standard_name": "healpix_index"}
INDEX_NAMES = ("cell", "cells", "cell_ids")
_CELL_DIMENSION = r".*(cell|pix|face).*|values?"


class Cells:
    """What a group says of its HEALPix grid."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.stated: Attributes = {}
        for attributes in (group.attributes, *(variable.attributes for variable in group.variables.values())):
            if describes_healpix(attributes):
                self.stated |= attributes
        ordering = self.stated.get("indexing_scheme", self.stated.get("healpix_order"))
        self.ordering = None if ordering is None else str(ordering)
        self.indexes = {name: variable for name, variable in group.variables.items() if _is_index(variable)}
        # Beside a `cell_ids`, a `cell` may only count the entries.
        self.index = max(self.indexes.values(), key=lambda variable: variable.name not in variable.dims, default=None)

    def space(self, variable: Variable) -> Space | None:
        """Return the dimension of a variable that runs over cells."""
        for dim, size in reversed(variable.sizes.items()):
            if self.index is not None:
                found = self.index.sizes == {dim: size}
            else:
                named = re.fullmatch(_CELL_DIMENSION, dim, re.I) is not None
                if (nside := self._stated_nside()) is not None:
                    found = named or size == 12 * nside**2
                else:
                    found = bool(nside_of(size)) and (named or len(variable.dims) == 1 or bool(self.stated))
                found &= not is_time(dim, self._group)
            if found:
                return Space({dim: size})
        return None

    def locate(self, space: Space, choices: Choices, *, is_sorted: bool = False) -> tuple[Healpix, np.ndarray | None]:
        """Return the grid, and the pixel of each entry, or None for a full sky in order."""
        nside = nside_of(space.size) if (stated := self._stated_nside()) is None else stated
        if nside is None:
            raise InputError(f"no Nside is stated, and {space.size:,} cells are not a full sky: add healpix_nside")
        grid = Healpix(nside, choices.nest(self.ordering))
        check_nside(grid.nside, nest=grid.nest)
        if space.size == grid.size and (self.index is None or is_sorted):
            return grid, None
        if self.index is None or space.size > grid.size:
            unlisted = " and no index of them" * (space.size < grid.size)
            raise InputError(f"the map has {space.size:,} cells{unlisted}, but {grid} has {grid.size:,}")
        pixels = self.index.read()
        return grid, None if space.size == grid.size and np.array_equal(pixels, np.arange(grid.size)) else pixels

    def _stated_nside(self) -> int | None:
        for key in ("healpix_nside", "nside"):
            if key in self.stated:
                return whole_number(self.stated[key], key)
        for key in ("refinement_level", "level"):
            if key in self.stated:
                level = whole_number(self.stated[key], key)
                if not 0 <= level < 30:
                    raise InputError(f"{key} is {level}, which is no HEALPix level")
                return 1 << level
        return None


def describes_healpix(attributes: Attributes) -> bool:
    names = (str(attributes.get(key)) for key in ("grid_mapping_name", "grid_name"))
    return "healpix_nside" in attributes or "healpix" in names


def grid_attributes(grid: Healpix) -> tuple[Attributes, Attributes | None]:
    """Describe a grid for CF and easy.gems, and apart for xdggs, which rejects their attributes."""
    scheme, level = ordering_name(grid.nest).lower(), grid.nside.bit_length() - 1
    crs: Attributes = {
        "grid_mapping_name": "healpix",
        "indexing_scheme": scheme,
        "healpix_nside": grid.nside,
        "healpix_order": "nest" if grid.nest else "ring",
    }
    if not grid.stored_nest:  # such a grid has no level
        return crs, None
    return crs | {"refinement_level": level}, {"grid_name": "healpix", "level": level, "indexing_scheme": scheme}


def _is_index(variable: Variable) -> bool:
    declared = variable.text("standard_name") == "healpix_index" or variable.text("grid_name") == "healpix"
    named = variable.name in INDEX_NAMES and variable.dtype.kind in "iu" and not variable.text("grid_mapping")
    return len(variable.dims) == 1 and (declared or named)
