"""What a field's values mean: how they may be blended, and the range that they never leave.

Every command reads it here: first from what the file states, and then from what the data show.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from fasthp.errors import require_choice
from fasthp.io.source import Column, MapInfo

KINDS = {
    "continuous": "continuous values",
    "total": "totals for each pixel, whose sum is kept",
    "class": "classes, which are never blended",
    "angle": "angles, which are blended the short way round",
    "accumulation": "an accumulation, which never falls between steps",
}
ROUNDING = 1e-4  # of the largest value: packed data miss a bound by about this much
_ANGLES = re.compile(r".*(_direction|_direction_at_.*|phase(_.*)?|azimuth_angle|_course)")
_COUNT_UNIT = re.compile(r"(ct|cts|counts?|ph|photons?|events?|hits?)(\s*(/\s*s|s\W*-1))?")
_COUNT_NAME = re.compile(r"(.*_)?(n?counts?|n?hits?|n_?(obs|events?|src|sources?|gal|stars?))|prob(ability)?")
_TURNS = {"deg": 360.0, "rad": 2 * math.pi}  # by the start of a unit
_FRACTION_UNITS = ("1", "(0 - 1)", "(0-1)", "0-1", "0..1", "fraction")


@dataclass(frozen=True)
class Meaning:
    kind: str = "continuous"
    low: float = -math.inf
    high: float = math.inf
    turn: float = 0.0  # of an angle, which runs from `low` over one turn
    full: float = math.inf  # what a percentage or a fraction would not exceed, if the data agree

    def seen(self, low: float, high: float, *, binary: bool = False) -> "Meaning":
        """Return the meaning of data with these extremes. They are `binary` if each is 0 or 1."""
        if not low <= high:
            return self
        if self.kind == "angle":
            start = -self.turn / 2 if low < 0 else 0.0
            return replace(self, low=min(start, low), high=max(start + self.turn, high))
        # A strictly positive field stays well above zero.
        floor = low / 2 if low > 0 else low if low >= -ROUNDING * high else -math.inf
        full = 1.0 if high == 1 else self.full
        ceiling = max(full, high) if math.isfinite(floor) and high <= full * (1 + ROUNDING) else math.inf
        kind = "class" if binary and low < high and self.kind == "continuous" else self.kind
        return replace(self, kind=kind, low=min(max(floor, self.low), low), high=max(min(ceiling, self.high), high))

    def __str__(self) -> str:
        bounds = [
            f"{word} {bound:.6g}" for word, bound in (("from", self.low), ("up to", self.high)) if math.isfinite(bound)
        ]
        return " ".join([KINDS[self.kind] + "," * bool(bounds), *bounds])

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity, so a default is left out."""
        return {name: value for name, value in asdict(self).items() if value != getattr(Meaning, name)}

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Meaning":
        numbers: dict[str, Any] = {name: float(value) for name, value in record.items() if name != "kind"}
        meaning = Meaning(record.get("kind", "continuous"), **numbers)
        require_choice("kind of value", meaning.kind, tuple(KINDS))
        if not (
            meaning.low <= meaning.high and (meaning.kind != "angle" or 0 < meaning.turn < math.inf > abs(meaning.low))
        ):
            raise ValueError("a field's range is malformed")
        return meaning


def stated_meanings(info: MapInfo, *, extensive: bool = False) -> list[Meaning]:
    """Return what the file says of each column. `extensive` makes totals of those that it leaves continuous."""
    variables, ranges = (info.dataset.get(key, {}) for key in ("variables", "ranges"))
    meanings = []
    for column in info.columns:
        meaning = _stated(column, variables.get(column.name, {}))
        low, high = ranges.get(column.name, (None, None))
        kind = "total" if extensive and meaning.kind == "continuous" else meaning.kind
        meanings.append(
            replace(meaning, kind=kind, low=-math.inf if low is None else low, high=math.inf if high is None else high)
        )
    return meanings


def _stated(column: Column, attributes: dict[str, Any]) -> Meaning:
    name, methods, step_type = (
        str(attributes.get(key, "")).lower() for key in ("standard_name", "cell_methods", "GRIB_stepType")
    )
    unit = column.unit.strip().lower()
    if attributes.keys() & {"flag_values", "flag_masks"} or column.dtype == "bool" or unit.startswith("code table"):
        return Meaning("class")
    if _ANGLES.fullmatch(name) and unit[:3] in _TURNS:
        return Meaning("angle", turn=_TURNS[unit[:3]])
    if re.search(r"pix(el)?\W*-1|/\s*pix", unit) or re.search(r"area:\s*sum", methods):
        return Meaning("total")
    if _COUNT_UNIT.fullmatch(unit) if unit else _COUNT_NAME.fullmatch(column.name.lower()):
        return Meaning("total")
    if step_type == "accum" or re.search(r"time:\s*sum", methods):
        return Meaning("accumulation")
    if unit in ("%", "percent"):
        return Meaning(full=100.0)
    return Meaning(full=1.0) if unit in _FRACTION_UNITS or "fraction" in name else Meaning()


def widest(meanings: Sequence[Meaning]) -> Meaning:
    """Return the meaning of a variable, from those of its levels."""
    return replace(meanings[0], low=min(m.low for m in meanings), high=max(m.high for m in meanings))


def accumulations(meanings: Sequence[Meaning]) -> list[int]:
    """Return their columns. Only blends with weights that are fixed and positive keep them from falling."""
    return [place for place, meaning in enumerate(meanings) if meaning.kind == "accumulation"]
