"""What a model of a noisy map keeps, so that its errors and realisations can include the noise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.io.source import MapInfo
from fasthp.sphere.grids import TILE

PREFIX = "noise."
MULTIPOLES = 96  # at which a spectrum is kept
BEYOND = 1000.0  # stands for the logarithm of infinity, which a file does not hold
NAME_BYTES = 500  # for the names and shapes of one column's tensors


class ColumnNoise(NamedTuple):
    """Variances and powers are logarithms, in the column's unit. The members of a pair have E's and B's spectrum."""

    spectrum: Tensor  # [2, multipoles] float32: l, and the logarithm of the signal's C_l
    scalars: Tensor  # [2] float32: the signal's white power, and the order of the quads in which the data were pooled
    patches: Tensor  # [patches, 5] float32: a unit vector, the noise there, and the signal's power over the usual
    tiles: Tensor  # [tiles] int32, rising; none in a compact model, for which the patches must do
    variances: Tensor  # [tiles, TILE] float16: each pixel's

    def powers(self) -> np.ndarray:
        degrees, logs = self.spectrum.double().numpy()
        return np.exp(np.interp(np.log1p(np.arange(degrees[-1] + 1)), np.log1p(degrees), logs))

    def at_pixels(self, pixels: Tensor) -> Tensor:
        """Return the variances of pixels that had a value, in float64."""
        places = torch.searchsorted(self.tiles, (pixels // TILE).int()).clamp(max=len(self.tiles) - 1)
        return self.variances[places, pixels % TILE].double().exp()


Noise = dict[int, ColumnNoise]  # of one step, by column; a column that was not filtered has none


def logarithm(values: np.ndarray | float) -> Tensor:
    with np.errstate(divide="ignore"):
        return torch.tensor(np.nan_to_num(np.log(values), nan=BEYOND).clip(-BEYOND, BEYOND), dtype=torch.float32)


def sampled_spectrum(powers: np.ndarray) -> Tensor:
    degrees = np.unique(np.geomspace(1, len(powers), MULTIPOLES).round().astype(np.int64)) - 1
    return torch.stack([torch.from_numpy(degrees).float(), logarithm(powers[degrees])])


def column_bytes(patches: int, tiles: int) -> int:
    return NAME_BYTES + 8 * (MULTIPOLES + 1) + 20 * patches + (4 + 2 * TILE) * tiles


def noise_tensors(noise: Sequence[Noise]) -> dict[str, Tensor]:
    return {
        f"{PREFIX}{step}.{column}.{name}": tensor.clone()
        for step, columns in enumerate(noise)
        for column, kept in columns.items()
        for name, tensor in kept._asdict().items()
    }


def parse_noise(tensors: dict[str, Tensor], info: MapInfo) -> list[Noise]:
    """Undo `noise_tensors`, or raise ValueError."""
    owners = {tuple(map(int, name.split(".")[1:3])) for name in tensors if name.startswith(PREFIX)}
    noise: list[Noise] = [{} for _ in range(info.steps if owners else 0)]
    for step, column in sorted(owners):
        kept = ColumnNoise(*(tensors[f"{PREFIX}{step}.{column}.{name}"] for name in ColumnNoise._fields))
        shapes = (2, kept.spectrum.shape[-1]), (2,), (len(kept.patches), 5), (len(kept.tiles),), (len(kept.tiles), TILE)
        types = torch.float32, torch.float32, torch.float32, torch.int32, torch.float16
        formed = [(part.shape, part.dtype) for part in kept] == list(zip(shapes, types, strict=True))
        if not (formed and len(kept.patches) and 0 <= kept.spectrum[0, -1] < 1 << 24 and column < len(info.columns)):
            raise ValueError("its noise is malformed")
        noise[step][column] = kept
    return noise
