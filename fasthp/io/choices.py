"""The user's choices of columns and ordering, checked against what an input has."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fasthp.errors import InputError
from fasthp.io.ordering import ordering_name

_IS_NESTED = {"ring": False, "nest": True, "nested": True}


class UnknownOrderingError(InputError):
    """Neither the input nor the user gives the ordering."""


@dataclass(frozen=True)
class Choices:
    fields: Sequence[str | int] = ()
    all_fields: bool = False
    hdu: int | None = None
    ordering: str | None = None
    multiorder_nside: int | None = None
    select: Mapping[str, object] = field(default_factory=dict)
    lenient: bool = False  # pass over choices that do not apply, as those of a map may not to its mask
    first_of_each: bool = False  # take the first value of an extra dimension that is not selected

    def columns(self, names: Sequence[str]) -> list[int]:
        """Return the places in `names` of the chosen columns."""
        if not self.fields:
            return list(range(len(names))) if self.all_fields else [0]
        places = [_require_column(names, chosen) for chosen in self.fields]
        for place in places:
            if places.count(place) > 1:
                raise InputError(f"the column {names[place]} is chosen twice")
        return places

    def require_no_selection(self) -> None:
        if self.select and not self.lenient:
            raise InputError("the map has no extra dimension: leave out --select")

    def nest(self, stated: str | None) -> bool:
        """Return whether the input is NESTED, given the ordering that it states, if any."""
        orderings = [_is_nested(ordering) for ordering in (stated, self.ordering) if ordering]
        if not orderings:
            raise UnknownOrderingError("the map does not state its ordering: pass --ordering ring or --ordering nested")
        if orderings[0] != orderings[-1]:
            raise InputError(f"the map states {ordering_name(orderings[0])} ordering: leave out --ordering")
        return orderings[0]


def find_column(names: Sequence[str], field: str | int) -> int | None:
    """Return the place of a column given by its exact name, its name in any letter case, or its index."""
    text = str(field).strip()
    if isinstance(field, str):
        folded = [name.casefold() for name in names]
        for candidates, wanted in ((list(names), field), (list(names), text), (folded, text.casefold())):
            if wanted in candidates:
                return candidates.index(wanted)
    return int(text) if text.isdecimal() and int(text) < len(names) else None


def list_columns(names: Sequence[str]) -> str:
    return ", ".join(f"{name} ({place})" for place, name in enumerate(names))


def nside_of(npix: int) -> int | None:
    """Return the Nside of a full sky of `npix` pixels, if there is one."""
    nside = math.isqrt(npix // 12)
    return nside if npix and 12 * nside**2 == npix else None


def whole_number(value: object, name: str) -> int:
    """Return a number from an input's metadata, where it may be text."""
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not number.is_integer():
        raise InputError(f"{name} is {value!r}, which is not a whole number")
    return int(number)


def _require_column(names: Sequence[str], field: str | int) -> int:
    place = find_column(names, field)
    if place is None:
        raise InputError(f"there is no column {field!r}; the columns are {list_columns(names)}")
    return place


def _is_nested(ordering: str) -> bool:
    nest = _IS_NESTED.get(ordering.strip().lower())
    if nest is None:
        raise InputError(f"the ordering {ordering!r} is neither ring nor nested")
    return nest
