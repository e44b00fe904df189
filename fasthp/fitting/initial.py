"""The model that `--init` starts a fit from."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from fasthp.errors import InputError
from fasthp.field import Field, load_field
from fasthp.fitting.decoding import DecoderMethod
from fasthp.fitting.direct import DirectMethod
from fasthp.fitting.feed import Statistics
from fasthp.fitting.methods import LearnedMethod, Method
from fasthp.fitting.networks import CoordinateMethod
from fasthp.fitting.settings import Settings, find_regions, flag
from fasthp.io.masks import check_same_frame
from fasthp.io.source import Source
from fasthp.models.coordinate import CoordinateArchitecture
from fasthp.models.decoder import DecoderArchitecture
from fasthp.models.model import Keyframe, Normalisation
from fasthp.models.pyramid import PyramidArchitecture
from fasthp.sphere.grids import Healpix, same_pixels

SHAPING = (
    *("model", "preset", "nside_grid", "grid_rows", "upsample", "levels", "growth", "features"),
    *("width", "depth", "activation", "frequencies", "sigma", "coordinates", "context"),
)
ALIKE = 4.0  # how many times larger, smaller or farther off a map's values may be, in the model's own scale


class Initial:
    def __init__(self, model: object, device: torch.device) -> None:
        """`model` is a Field, which stays as it is, or the path of one."""
        field = model if isinstance(model, Field) else load_field(str(model), device)
        self._contents, self.shape = field.contents, field.contents.architecture
        self.method = self._method()

    def _method(self) -> type[Method] | None:
        """Return the one that trains such a model. The others are solved for, and so start from nothing."""
        if isinstance(self.shape, PyramidArchitecture):
            return DirectMethod if self.shape.skip else LearnedMethod
        trained: dict[type, type[Method]] = {DecoderArchitecture: DecoderMethod}
        return (trained | {CoordinateArchitecture: CoordinateMethod}).get(type(self.shape))

    def inherited(self, given: Settings) -> Settings:
        """Return the settings with those that shaped the model."""
        record, defaults = self._contents.training, Settings()
        own = {name: record.get(name, getattr(defaults, name)) for name in SHAPING}
        known = self.shape.to_json() | {"model": self.shape.name}
        for name, value in own.items():
            if getattr(given, name) not in (value, getattr(defaults, name), known.get(name)):
                raise InputError(f"the model of --init has its own shape: leave out {flag(name)}")
        if self.method is None:
            return replace(given, **own, max_size=given.max_size or record.get("max_size"))
        precision = given.precision or self._contents.precision
        return replace(replace(given, **own), model=self.shape.name, precision=precision)

    def check(self, outputs: Source) -> None:
        """Refuse a map that the model has no room for."""
        ours, theirs, shape = outputs.info, self._contents.info, self.shape
        check_same_frame(ours, theirs, "the model of --init")
        if len(ours.columns) != shape.outputs:
            raise InputError(
                f"the model of --init has {shape.outputs} outputs, and the map needs {len(ours.columns)}:"
                " choose the same fields"
            )
        if self.method in (LearnedMethod, CoordinateMethod) and shape.timed != (ours.steps > 1):
            raise InputError("of the map and the model of --init, only one is a series")
        if self.method is None or (levels := shape.pyramids.get("grid")) is None:
            return
        regions = getattr(levels, "regions", ())
        whole_skies = isinstance(ours.grid, Healpix) and isinstance(theirs.grid, Healpix) and not regions
        if not (whole_skies or (same_pixels(ours.grid, theirs.grid) and regions in ((), find_regions(outputs)))):
            raise InputError(f"the model of --init was made for other pixels ({theirs.grid}) than the map's")

    def keyframe(self, step: int) -> Keyframe:
        keyframes = self._contents.predictor.keyframes
        return keyframes[min(step, len(keyframes) - 1)]

    def normalisation(self, step: int, columns: Sequence[Statistics], fresh: Normalisation) -> Normalisation:
        """Keep the model's own, unless the map has another scale or unit. Then only its pattern is a start."""
        kept, pairs = self.keyframe(step).normalisation, []
        for place, column in enumerate(columns):
            mean, scale = kept.means[place], kept.scales[place]
            near = abs(fresh.means[place] - mean) <= ALIKE * scale
            chosen = kept if near and scale / ALIKE < column.deviation < scale * ALIKE else fresh
            pairs.append((chosen.means[place], chosen.scales[place]))
        return Normalisation(*zip(*pairs, strict=True))
