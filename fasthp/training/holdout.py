"""The random split of a map's pixels into those that are trained on and those that are held out."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fasthp.training.tiles import Tiles


@dataclass(frozen=True)
class Holdout:
    share: float
    seed: int
    first: int = 0  # the number of the map's first pixel: the steps of a series hide different pixels

    def hides(self, pixels: Tensor) -> Tensor:
        """A hash of the pixel's number (int64) decides, so the split depends on neither the file nor the device."""
        state = (pixels + _signed((self.seed << 32) + 1 + self.first)).mul_(_signed(0x9E3779B97F4A7C15))
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64's mixing
            state ^= (state >> shift).bitwise_and_((1 << 64 - shift) - 1)
            state *= _signed(factor)
        return state < int(self.share * 2**64) - 2**63

    def keep(self, tiles: Tiles, *, hidden: bool) -> None:
        """Blank all but the hidden pixels, or all but the others, in place."""
        if self.share:
            size = tiles.values.shape[2]
            pixels = tiles.ids[:, None] * size + torch.arange(size, device=tiles.ids.device)
            tiles.values.masked_fill_(self.hides(pixels) != hidden, math.nan)


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)
