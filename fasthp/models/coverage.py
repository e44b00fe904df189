"""Which pixels of the input had a value."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fasthp.io.map_info import MapInfo
from fasthp.io.source import TILE, all_tiles
from fasthp.sphere.healpix import ang2pix
from fasthp.sphere.rings import is_power_of_two


def find_toggles(tiles: Tensor, valid: Tensor) -> Tensor:
    """Return the pixels at which runs of `valid` [tiles, TILE] start and stop. The tiles are in increasing order."""
    padded = torch.nn.functional.pad(valid, (1, 1))
    tile, place = (padded[:, 1:] != padded[:, :-1]).nonzero().unbind(1)
    return _without_pairs((tiles[tile] * TILE + place).int())


def join_toggles(pieces: Sequence[Tensor]) -> Tensor:
    """Join the toggles of separate parts of a map."""
    return _without_pairs(torch.cat(list(pieces)).sort().values)


def _without_pairs(toggles: Tensor) -> Tensor:
    """A run that starts where the last one stops is one with it."""
    pixels, counts = toggles.unique_consecutive(return_counts=True)
    return pixels[counts == 1]


@dataclass(frozen=True)
class Coverage:
    """For each column, the increasing pixel numbers (int32, storage order) at which runs of values start and stop."""

    info: MapInfo
    toggles: tuple[Tensor, ...]

    @property
    def counts(self) -> list[int]:
        """The number of valid pixels in each column."""
        return [int((toggles[1::2] - toggles[::2]).sum()) for toggles in self.toggles]

    @property
    def complete(self) -> bool:
        return all(count == self.info.npix for count in self.counts)

    def to(self, device: torch.device) -> "Coverage":
        return Coverage(self.info, tuple(toggles.to(device) for toggles in self.toggles))

    def at_directions(self, theta: Tensor, phi: Tensor) -> Tensor:
        """Return whether the pixel around each finite direction had a value, [columns, n]."""
        return self._at_own_pixels(ang2pix(self.info.nside, theta, phi, nest=self.info.stored_nest))

    def at_pixels(self, nside: int, pixels: Tensor, *, nest: bool) -> Tensor:
        """As `at_directions`, for the centres of the pixels of any map."""
        if nest == self.info.stored_nest and nside == self.info.nside:
            return self._at_own_pixels(pixels)
        if nest and self.info.stored_nest and nside > self.info.nside:
            return self._at_own_pixels(pixels // (nside // self.info.nside) ** 2)
        import healpy

        angles = healpy.pix2ang(nside, pixels.cpu().numpy(), nest=nest)
        return self.at_directions(*(torch.from_numpy(angle).to(pixels.device) for angle in angles))

    def tiles(self, nside: int) -> np.ndarray:
        """Return the tiles of a map at `nside`, in storage order, outside which every pixel is missing."""
        every = all_tiles(12 * nside**2)
        if nside != self.info.nside and not (self.info.stored_nest and is_power_of_two(nside)):
            return every
        scaled = torch.cat(self.toggles).cpu().numpy().astype(np.int64) * nside**2
        step = self.info.nside**2 * TILE
        starts, stops = scaled[::2] // step, -(-scaled[1::2] // step)
        open_runs = np.bincount(starts, minlength=len(every) + 1) - np.bincount(stops, minlength=len(every) + 1)
        return every[np.cumsum(open_runs)[:-1] > 0]

    def _at_own_pixels(self, pixels: Tensor) -> Tensor:
        pixels = pixels.int()
        return torch.stack([torch.searchsorted(toggles, pixels, right=True) % 2 == 1 for toggles in self.toggles])
