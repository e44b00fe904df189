"""A fitted field: a model that answers in the unit, and with the gaps, of the map that it was fitted to."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fasthp.errors import InputError, require_integer
from fasthp.io.map_info import MAX_NSIDE, MapInfo, check_nside
from fasthp.io.outputs import check_output
from fasthp.io.source import TILE, Source, all_tiles
from fasthp.kernels.operands import Directions
from fasthp.models.coverage import Coverage
from fasthp.models.file import Contents, read_model, write_model
from fasthp.models.model import Model
from fasthp.models.normalisation import Normalisation
from fasthp.ops.backend import resolve_device
from fasthp.ops.directions import as_angles, check_colatitude
from fasthp.sphere.grids import Healpix
from fasthp.sphere.rings import is_power_of_two

if TYPE_CHECKING:
    from fasthp.evaluation.summary import Summary

Coordinate = ArrayLike | Tensor | None


class Field:
    """Made by `fit_field` and `load_field`. With several columns, every result has a leading axis for them."""

    def __init__(
        self, model: Model, normalisation: Normalisation, coverage: Coverage, training: dict[str, Any]
    ) -> None:
        self.model, self.normalisation, self.training = model, normalisation, training
        self.coverage = coverage.to(model.device)
        self.summary: Summary | None = None  # the errors and speed, straight after a fit
        self._has_gaps = not coverage.complete
        self._dtype = torch.float32 if self.info.read_dtype == np.float32 else torch.float64

    @property
    def info(self) -> MapInfo:
        """The input's Nside, ordering, columns, units and header cards."""
        return self.coverage.info

    @property
    def device(self) -> torch.device:
        return self.model.device

    def to(self, device: str | torch.device) -> "Field":
        """Return a copy on `device`."""
        return _from_contents(self._contents(), resolve_device(device))

    def save(self, path: str | Path) -> None:
        """Write the model file. An earlier file there is replaced, once the new one is whole."""
        check_output(path, overwrite=True)
        write_model(self._contents(), path)

    def sample(
        self,
        *,
        lon: Coordinate = None,
        lat: Coordinate = None,
        theta: Coordinate = None,
        phi: Coordinate = None,
        fill_gaps: bool = False,
    ) -> Any:
        """Return the field at `lon` and `lat` in degrees, or at colatitude `theta` and longitude `phi` in radians.

        Arrays give an array. Tensors give a tensor on their device, differentiable in the coordinates.
        The result is NaN for a NaN coordinate and, unless `fill_gaps`, where the input had no value.
        """
        given = next((angle for angle in (lon, lat, theta, phi) if isinstance(angle, Tensor)), None)
        home = torch.device("cpu") if given is None else given.device
        theta, phi = _directions(lon, lat, theta, phi, home)
        check_colatitude(theta)
        pieces = (angle.flatten().split(self.model.backend.batch_size) for angle in (theta, phi))
        values = torch.cat([self._at_directions(t, p, fill_gaps).to(home) for t, p in zip(*pieces, strict=True)], 1)
        values = values.view(len(values), *theta.shape).squeeze(0)
        return values.numpy()[()] if given is None else values

    def render(self, nside: int | None = None, *, nest: bool | None = None, fill_gaps: bool = False) -> np.ndarray:
        """Return the field at the pixel centres of a full-sky map: by default the input's Nside and ordering."""
        return self._render(nside, nest, fill_gaps, torch.device("cpu")).numpy()

    def render_tensor(self, nside: int | None = None, *, nest: bool | None = None, fill_gaps: bool = False) -> Tensor:
        """As `render`, into a tensor on the field's device."""
        return self._render(nside, nest, fill_gaps, self.device)

    def as_source(self, nside: int | None = None, *, nest: bool | None = None, fill_gaps: bool = False) -> Source:
        """Return a map that is rendered piece by piece as it is read."""
        return _Rendering(self, self._output_info(nside, nest, fill_gaps), fill_gaps)

    def _contents(self) -> Contents:
        model = self.model
        return Contents(model.architecture, self.normalisation, self.coverage, self.training, model.grid, model.weights)

    def _output_info(self, nside: int | None, nest: bool | None, fill_gaps: bool) -> MapInfo:
        nside = self.info.nside if nside is None else nside
        require_integer("Nside", nside, 1, MAX_NSIDE)
        nest = self.info.nest and is_power_of_two(nside) if nest is None else nest
        check_nside(nside, nest=nest)
        columns = tuple(replace(column, dtype=column.float_dtype.name) for column in self.info.columns)
        return replace(
            self.info, grid=Healpix(int(nside), nest), columns=columns, partial=self.info.partial and not fill_gaps
        )

    def _render(self, nside: int | None, nest: bool | None, fill_gaps: bool, device: torch.device) -> Tensor:
        info = self._output_info(nside, nest, fill_gaps)
        tiles = torch.arange(-(-info.npix // TILE), device=self.device)
        values = torch.empty((len(info.columns), info.npix), dtype=self._dtype, device=device)
        size = self.model.backend.batch_size
        for piece, out in zip(tiles.split(size // TILE), values.split(size, 1), strict=True):
            out.copy_(self._at_tiles(info.nside, piece, info.nest, fill_gaps)[:, : out.shape[1]])
        return values.squeeze(0)

    def _at_tiles(self, nside: int, tiles: Tensor, nest: bool, fill_gaps: bool) -> Tensor:
        values = self._in_units(self.model.predict(self.model.pyramid.pixels(nside, tiles, TILE, nest=nest)))
        if self._has_gaps and not fill_gaps:
            pixels = (tiles[:, None] * TILE + torch.arange(TILE, device=self.device)).flatten()
            known = self.coverage.at_pixels(nside, pixels.clamp_(max=12 * nside**2 - 1), nest=nest)
            values = values.where(known, math.nan)
        return values

    def _at_directions(self, theta: Tensor, phi: Tensor, fill_gaps: bool) -> Tensor:
        theta, phi = theta.to(self.device), phi.to(self.device)
        known = (theta + phi).isfinite()
        if torch.is_grad_enabled() and (theta.requires_grad or phi.requires_grad):
            outputs = self.model.predict_differentiably(theta.where(known, 0.0), phi.where(known, 0.0))
        else:
            outputs = self.model.predict(Directions(theta.contiguous(), phi.contiguous()))
        if self._has_gaps and not fill_gaps:
            known = known & self.coverage.at_directions(
                theta.detach().where(known, 0.0), phi.detach().where(known, 0.0)
            )
        return self._in_units(outputs).where(known, math.nan)

    def _in_units(self, outputs: Tensor) -> Tensor:
        return self.normalisation.undo(outputs).to(self._dtype)


class _Rendering(Source):
    def __init__(self, field: Field, info: MapInfo, fill_gaps: bool) -> None:
        self.info, self._field, self._fill_gaps = info, field, fill_gaps
        self.tiles = field.coverage.tiles(info.nside) if info.partial else all_tiles(info.npix)

    def read(self, start: int, stop: int) -> np.ndarray:
        tiles = torch.tensor(self.tiles[start:stop], device=self._field.device)
        values = self._field._at_tiles(self.info.nside, tiles, self.info.stored_nest, self._fill_gaps).cpu().numpy()
        values = values.reshape(len(values), -1, TILE)
        values[:, -1, self.info.npix - self.tiles[stop - 1] * TILE :] = np.nan
        return values


def load_field(path: str | Path, device: str | torch.device | None = None) -> Field:
    """Read a model file, onto the GPU if there is one and `device` does not say otherwise."""
    return _from_contents(read_model(path), resolve_device(device))


def _from_contents(contents: Contents, device: torch.device) -> Field:
    model = Model(contents.architecture, device).load(contents.grid, contents.weights)
    return Field(model, contents.normalisation, contents.coverage, contents.training)


def _directions(
    lon: Coordinate, lat: Coordinate, theta: Coordinate, phi: Coordinate, device: torch.device
) -> tuple[Tensor, Tensor]:
    if lon is not None and lat is not None and theta is None and phi is None:
        lon, lat = as_angles(lon, lat, device)
        return torch.deg2rad(90 - lat), torch.deg2rad(lon)
    if theta is not None and phi is not None and lon is None and lat is None:
        return as_angles(theta, phi, device)
    raise InputError("give either lon and lat, in degrees, or theta and phi, in radians")
