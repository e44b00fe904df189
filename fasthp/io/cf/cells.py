"""HEALPix grids as easy.gems, CF and xdggs describe them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fasthp.errors import InputError
from fasthp.io.cf.variables import Array, Attributes, Dataset, read, sizes, text
from fasthp.io.source import check_nside, ordering_name
from fasthp.io.table import Choices, nside_of, whole_number
from fasthp.sphere.grids import Healpix

INDEX_ATTRIBUTES = {"standard_name": "healpix_index"}
INDEX_NAMES = ("cell", "cells", "cell_ids")
_CELL_DIMENSION = r".*(cell|pix|face).*|values?"


class Cells:
    """What a dataset says of the HEALPix grid of the variables that name one grid mapping, or none."""

    def __init__(self, dataset: Dataset, variables: Sequence[Array], mapping: str) -> None:
        self._dataset, self._indexes = dataset, [variable for variable in variables if is_index(variable)]
        own = [v.attrs for v in variables if v.name == mapping and describes_healpix(v.attrs)]
        statements = own or [held.attrs for held in (dataset, *variables) if describes_healpix(held.attrs)]
        self.stated = bool(statements)
        self._nsides = {nside for attributes in statements for nside in _stated_nsides(attributes)}
        stated = [attributes.get(key) for attributes in statements for key in ("indexing_scheme", "healpix_order")]
        self._orderings = {str(ordering).strip().lower().removesuffix("ed") for ordering in stated if ordering}

    def indexes(self, dim: str) -> list[Array]:
        """Return the lists of a dimension's cells. Beside a `cell_ids`, a `cell` may only count the entries."""
        return sorted((index for index in self._indexes if index.dims == (dim,)), key=lambda index: index.name == dim)

    def dimensions(self, variable: Array) -> list[str]:
        """Return those of a variable that may run over cells."""
        if self._indexes:
            return [dim for dim in sizes(variable) if self.indexes(dim)]
        named = {dim: re.fullmatch(_CELL_DIMENSION, dim, re.I) is not None for dim in sizes(variable)}
        if self._nsides:
            return [dim for dim, size in sizes(variable).items() if named[dim] or nside_of(size) in self._nsides]
        any_name = variable.ndim == 1 or self.stated
        return [dim for dim, size in sizes(variable).items() if nside_of(size) and (named[dim] or any_name)]

    def locate(self, dim: str, choices: Choices) -> tuple[Healpix, np.ndarray | None]:
        """Return the grid, and the pixel of each entry, or None for a full sky in order."""
        for what, stated in ("Nside", self._nsides), ("ordering", self._orderings):
            if len(stated) > 1:
                listed = " and ".join(sorted(map(str, stated)))
                raise InputError(f"the {what} is stated as {listed}: name the right `grid_mapping` in the variable")
        size, indexes = self._dataset.sizes[dim], self.indexes(dim)
        nside = min(self._nsides, default=nside_of(size))
        if nside is None:
            raise InputError(f"no Nside is stated, and {size:,} cells are not a full sky: add healpix_nside")
        grid = Healpix(nside, choices.nest(min(self._orderings, default=None)))
        check_nside(grid.nside, nest=grid.nest)
        if size == grid.size and not indexes:
            return grid, None
        if not indexes or size > grid.size:
            unlisted = " and no index of them" * (size < grid.size)
            raise InputError(f"the map has {size:,} cells{unlisted}, but {grid} has {grid.size:,}")
        pixels = read(indexes[0])
        return grid, None if size == grid.size and np.array_equal(pixels, np.arange(size)) else pixels


def _stated_nsides(attributes: Mapping[Any, Any]) -> list[int]:
    nsides = [whole_number(attributes[key], key) for key in ("healpix_nside", "nside") if key in attributes]
    for key in ("refinement_level", "level"):
        if key in attributes and not nsides:
            if not 0 <= (level := whole_number(attributes[key], key)) < 30:
                raise InputError(f"{key} is {level}, which is no HEALPix level")
            nsides.append(1 << level)
    return nsides


def describes_healpix(attributes: Mapping[Any, Any]) -> bool:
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


def is_index(variable: Array) -> bool:
    declared = text(variable, "standard_name") == "healpix_index" or text(variable, "grid_name") == "healpix"
    named = variable.name in INDEX_NAMES and variable.dtype.kind in "iu" and not text(variable, "grid_mapping")
    return variable.ndim == 1 and (declared or named)
