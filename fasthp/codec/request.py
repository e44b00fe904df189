"""What the user asks of the compressor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from fasthp.errors import InputError, require_integer


@dataclass(frozen=True)
class Request:
    max_error: float | Sequence[float] | None = None  # for all fields, or for each; default: 1% of each one's deviation
    bpp: float | None = None  # bits for each pixel of each field and step, with the whole file counted
    effort: int = 2  # 1 codes once, 2 tunes on a sample of each field, and 3 tries every setting on every piece
    lossy_integers: bool = False

    def __post_init__(self) -> None:
        require_integer("the effort", self.effort, 1, 3)
        if self.max_error is not None and self.bpp is not None:
            raise InputError("give either a bound on the error or a size in bits a pixel, not both")
        if not all(isinstance(bound, Real) and 0 <= bound < math.inf for bound in self._bounds):
            raise InputError(f"the bound on the error must be finite, and zero or more, not {self.max_error!r}")
        if self.bpp is not None and not (isinstance(self.bpp, Real) and 0 < self.bpp <= 64):
            raise InputError(f"the bits a pixel must be above 0 and at most 64, not {self.bpp!r}")

    def bounds(self, fields: int) -> Sequence[float | None]:
        """Return the bound that was given for each field."""
        if self.max_error is None:
            return [None] * fields
        if len(self._bounds) not in (1, fields):
            raise InputError(f"there are {len(self._bounds)} bounds for {fields} fields: give one, or one for each")
        return [float(bound) for bound in self._bounds] * (fields // len(self._bounds))

    @property
    def _bounds(self) -> list[float]:
        if self.max_error is None:
            return []
        return list(self.max_error) if isinstance(self.max_error, Sequence) else [self.max_error]
