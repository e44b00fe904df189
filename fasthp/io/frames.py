"""Positions in another celestial frame than the map's."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError, require_choice
from fasthp.io.masks import frame
from fasthp.io.source import Cards
from fasthp.sphere.pixels import unit_vectors

_ASTROPY_NAMES = {"equatorial": "icrs", "Galactic": "galactic", "ecliptic": "barycentricmeanecliptic"}
_NAMES = {"icrs": "equatorial", "equatorial": "equatorial", "galactic": "Galactic", "ecliptic": "ecliptic"}


def in_map_frame(theta: Tensor, phi: Tensor, given: str, cards: Cards) -> tuple[Tensor, Tensor]:
    """Return directions in the frame that the map's cards state, from those in the `given` one."""
    require_choice("frame", str(given).lower(), tuple(_NAMES))
    theirs, ours = _NAMES[given.lower()], frame(cards)
    if ours not in _ASTROPY_NAMES:
        stated = f"is in the unknown frame {ours}" if ours else "states no frame (COORDSYS)"
        raise InputError(f"the map {stated}, so it cannot take {theirs} positions: give its own lon and lat")
    if ours == theirs:
        return theta, phi
    x, y, z = (unit_vectors(theta, phi) @ torch.from_numpy(_rotation(theirs, ours)).to(theta.device)).unbind(-1)
    return torch.atan2(torch.hypot(x, y), z), torch.atan2(y, x)


@cache
def _rotation(start: str, end: str) -> np.ndarray:
    """Return where the three axes of one frame lie in another, as rows."""
    from astropy.coordinates import SkyCoord

    axes = SkyCoord([0, 90, 0], [0, 0, 90], unit="deg", frame=_ASTROPY_NAMES[start])
    return np.array(axes.transform_to(_ASTROPY_NAMES[end]).cartesian.xyz.value.T)
