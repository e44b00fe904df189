"""What the user asks of the compressor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

from fasthp.errors import InputError, require_integer

if TYPE_CHECKING:
    from fasthp.io.source import MapInfo

ABSOLUTE, RELATIVE, LOCAL = KINDS = "absolute", "relative", "local"  # of bound
LOCAL_SHARE = 0.01  # of the spread of a value's patch, and of its field's standard deviation
Bounds = float | Sequence[float] | Mapping[str, float] | None  # for all fields, or for each in order or by name


@dataclass(frozen=True)
class Request:
    """With no bound and no size, the bound is local."""

    max_error: Bounds = None
    bpp: float | None = None  # bits for each pixel of each field and step, with the whole file counted
    effort: int = 2  # 1 codes once, 2 tunes on a sample of each field, and 3 tries every setting on every piece
    lossy_integers: bool = False
    max_relative_error: Bounds = None  # as a share of each value's own size

    def __post_init__(self) -> None:
        require_integer("the effort", self.effort, 1, 3)
        if sum(aim is not None for aim in (self.max_error, self.max_relative_error, self.bpp)) > 1:
            raise InputError("give only one of a bound on the error, a relative bound, and a size in bits a pixel")
        if self.kind == RELATIVE and not all(
            isinstance(bound, Real) and 0 <= bound < 1 for bound in self.listed_bounds
        ):
            raise InputError(f"the relative bound must be zero or more, and below 1, not {self.max_relative_error!r}")
        if not all(isinstance(bound, Real) and 0 <= bound < math.inf for bound in self.listed_bounds):
            raise InputError(f"the bound on the error must be finite, and zero or more, not {self.max_error!r}")
        if self.bpp is not None and not (isinstance(self.bpp, Real) and 0 < self.bpp <= 64):
            raise InputError(f"the bits a pixel must be above 0 and at most 64, not {self.bpp!r}")

    @property
    def kind(self) -> str:
        if self.max_relative_error is not None:
            return RELATIVE
        return LOCAL if self.max_error is None and self.bpp is None else ABSOLUTE

    def bounds(self, info: "MapInfo") -> Sequence[float | None]:
        """Return the bound that was given for each column. That of a field holds for all its levels."""
        variables, bounds = info.variables, [float(bound) for bound in self.listed_bounds]
        if self._given is None:
            return [None] * len(info.columns)
        if isinstance(self._given, Mapping):
            names = [variable.name for variable in variables]
            from fasthp.io.table import find_column  # not above, where --help would wait for NumPy

            places = [find_column(names, name) for name in self._given]
            if len(places) != len(names) or set(places) != set(range(len(names))):
                raise InputError(f"bounds by name must name each field once: {', '.join(names)}")
            bounds = [bounds[places.index(place)] for place in range(len(names))]
        if len(bounds) == len(variables):
            return [bound for bound, variable in zip(bounds, variables, strict=True) for _ in variable.columns]
        if len(bounds) not in (1, len(info.columns)):
            raise InputError(f"there are {len(bounds)} bounds for {len(variables)} fields: give one, or one for each")
        return bounds * (len(info.columns) // len(bounds))

    @property
    def _given(self) -> Bounds:
        return self.max_relative_error if self.kind == RELATIVE else self.max_error

    @property
    def listed_bounds(self) -> list[float]:
        if self._given is None:
            return []
        if isinstance(self._given, Mapping):
            return list(self._given.values())
        return list(self._given) if isinstance(self._given, Sequence) else [self._given]
