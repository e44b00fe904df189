"""What a user can choose about a fit. None means that the preset or the data decides."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from fasthp.errors import InputError, require_choice, require_integer, require_positive
from fasthp.models.architecture import PRECISIONS
from fasthp.sizes import parse_size
from fasthp.sphere.levels import check_growth

GRID_MODELS = ("healpix", "equirect")
MODELS = (*GRID_MODELS, "hashgrid", "fourier", "positional", "harmonics", "siren", "wire", "mlp")
MAX_BATCH = 1 << 24
MAX_UPSAMPLE = 16

_FOURIER = {"model": "fourier", "steps": 4000, "batch_size": 32768}
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"width": 256, "depth": 4},
    "fourier-small": _FOURIER | {"frequencies": 20, "sigma": 3.0, "width": 64, "depth": 3},
    "fourier": _FOURIER,
    "fourier-large": _FOURIER | {"frequencies": 256, "sigma": 10.0, "width": 256, "depth": 5},
    "fourier-context": _FOURIER | {"context": 91},
}
# The settings that only some models take.
_TAKERS = {
    "nside_grid": ("healpix",),
    "grid_rows": ("equirect",),
    **dict.fromkeys(("levels", "features", "growth"), (*GRID_MODELS, "hashgrid")),
    "frequencies": ("fourier", "positional", "harmonics"),
    "sigma": ("fourier",),
    "coordinates": ("fourier", "positional", "siren", "wire", "mlp"),
    **dict.fromkeys(("activation", "context", "steps"), MODELS[len(GRID_MODELS) :]),
}


@dataclass(frozen=True)
class FitSettings:
    model: str | None = None
    preset: str | None = None
    nside_grid: int | None = None
    grid_rows: int | None = None
    upsample: int = 1
    levels: int | None = None
    growth: float | None = None
    features: int | None = None
    width: int | None = None
    depth: int | None = None
    activation: str | None = None
    frequencies: int | None = None
    sigma: float | None = None
    coordinates: str | None = None
    context: int | None = None
    precision: str | None = None
    max_size: int | str | None = None
    holdout: float = 0.0
    epochs: int | None = None
    steps: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    seed: int = 0
    deterministic: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):  # JSON, and so the model file, takes only Python's own numbers
                object.__setattr__(self, name, value.item())
        for name, choices in ("model", MODELS), ("preset", tuple(PRESETS)), ("precision", PRECISIONS):
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), choices)
        if not isinstance(self.holdout, Real) or not 0 <= self.holdout < 1:
            raise InputError(f"the held-out share must be at least 0 and below 1, not {self.holdout!r}")
        if self.lr is not None:
            require_positive("the learning rate", self.lr)
        if self.growth is not None:
            check_growth(self.growth)
        counts = {"epochs": 10**6, "steps": 10**9, "batch_size": MAX_BATCH, "levels": 40, "features": 16}
        for name, most in (counts | {"width": 1024, "depth": 16, "upsample": MAX_UPSAMPLE}).items():
            if getattr(self, name) is not None:
                require_integer(flag(name), getattr(self, name), 1, most)
        require_integer("the seed", self.seed, 0, 2**32 - 1)
        if self.max_size is not None:
            parse_size(self.max_size)

    def resolved(self, default_model: str) -> "FitSettings":
        """Return these settings with the model named, and the preset's values where the user gave none."""
        preset = PRESETS.get(self.preset or "", {})
        asked = "healpix" if self.nside_grid is not None else "equirect" if self.grid_rows is not None else None
        model = self.model or preset.get("model") or asked or default_model
        if self.preset and model not in ([preset["model"]] if "model" in preset else GRID_MODELS):
            raise InputError(f"--preset {self.preset} does not go with --model {model}: leave one out")
        for name, takers in _TAKERS.items():
            if getattr(self, name) not in (None, "relu") and model not in takers:
                raise InputError(f"{flag(name)} is for --model {', '.join(takers)}, not {model}")
        unset = {name: value for name, value in preset.items() if getattr(self, name) is None}
        return replace(replace(self, **unset), model=model)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
