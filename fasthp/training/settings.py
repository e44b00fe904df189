"""What a user can choose about a fit. None means that the preset or the data decides."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from fasthp.errors import InputError, require_integer
from fasthp.io.map_info import MapInfo
from fasthp.kernels.operands import MAX_FEATURES, MAX_OUTPUTS
from fasthp.models.architecture import Architecture, level_nsides
from fasthp.sphere.rings import Region

MODELS = ("healpix",)
PRESETS = ("paper",)
MAX_BATCH = 1 << 24
FINEST_DEFAULT_GRID = 2048  # 537 MB of float32


@dataclass(frozen=True)
class FitSettings:
    model: str = "healpix"
    preset: str | None = None
    nside_grid: int | None = None
    levels: int | None = None
    features: int | None = None
    width: int | None = None
    depth: int | None = None
    holdout: float = 0.0
    epochs: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    seed: int = 0
    deterministic: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):  # JSON, and so the model file, takes only Python's own numbers
                object.__setattr__(self, name, value.item())
        if self.model not in MODELS:
            raise InputError(f"unknown model {self.model!r}: choose from {', '.join(MODELS)}")
        if self.preset not in (None, *PRESETS):
            raise InputError(f"unknown preset {self.preset!r}: choose from {', '.join(PRESETS)}")
        if not isinstance(self.holdout, Real) or not 0 <= self.holdout < 1:
            raise InputError(f"the held-out share must be at least 0 and below 1, not {self.holdout!r}")
        if self.lr is not None and (not isinstance(self.lr, Real) or not 0 < self.lr < math.inf):
            raise InputError(f"the learning rate must be a positive number, not {self.lr!r}")
        if self.epochs is not None:
            require_integer("the number of epochs", self.epochs, 1, 1_000_000)
        if self.batch_size is not None:
            require_integer("the batch size", self.batch_size, 1, MAX_BATCH)
        require_integer("the seed", self.seed, 0, 2**32 - 1)

    def architecture(self, info: MapInfo, region: Region | None) -> Architecture:
        paper, outputs = self.preset == "paper", len(info.columns)
        require_integer("the number of fields", outputs, 1, MAX_OUTPUTS)
        # As fine as the data: a coarser grid cannot hold point sources.
        default_grid = min(1 << (info.nside - 1).bit_length(), FINEST_DEFAULT_GRID)
        nside = _chosen(self.nside_grid, default_grid)
        features = _chosen(self.features, 2 if paper and outputs == 1 else min(outputs + 1, MAX_FEATURES))
        return Architecture(
            nside=nside,
            levels=len(level_nsides(nside, self.levels)),
            features=features,
            width=_chosen(self.width, 256 if paper else 64),
            depth=_chosen(self.depth, 4 if paper else 2),
            outputs=outputs,
            skip=not paper and features >= outputs,
            region=region,
        )


def _chosen(value: int | None, default: int) -> int:
    return default if value is None else value
