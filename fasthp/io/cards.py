"""Which FITS cards describe a map, and so travel with it, and what they say of its frame."""

import math
import re

from fasthp.io.map_info import Cards

COMMENTARY_KEYS = ("COMMENT", "HISTORY")  # each is kept as one text, with a line for each card
INDEX_NAMES = ("PIXEL", "PIX", "UNIQ")
_LAYOUT_KEY = re.compile(
    r"|SIMPLE|EXTEND|XTENSION|BITPIX|NAXIS\d*|PCOUNT|GCOUNT|TFIELDS|THEAP|CHECKSUM|DATASUM|CONTINUE|END"
    r"|T(TYPE|FORM|UNIT|NULL|SCAL|ZERO|DISP|DIM|BCOL|COMM|UCD|[DL]MIN|[DL]MAX)\d+|BANDSHDU"
    r"|PIXTYPE|ORDERING|NSIDE|ORDER|NPIX|OBS_NPIX|FIRSTPIX|LASTPIX|INDXSCHM|GRAIN|BAD_DATA|MOC|MOCORDER"
)
_FRAMES = {
    "Galactic": ("G", "GAL", "GALACTIC"),
    "ecliptic": ("E", "ECL", "ECLIPTIC"),
    "equatorial": ("C", "Q", "CEL", "CELESTIAL", "EQ", "EQU", "EQUATORIAL", "ICRS", "FK5", "J2000"),
}


def descriptive(cards: Cards) -> Cards:
    """Return the cards that stay true when the map is written in another layout."""
    return {key: value for key, value in cards.items() if _is_descriptive(key.strip().upper(), value)}


def frame(cards: Cards) -> str | None:
    """Return one name for all the spellings of a frame, or None if the cards give none."""
    stated = str(cards.get("COORDSYS", "")).strip().upper()
    if stated in ("", "UNKNOWN"):
        return None
    return next((name for name, spellings in _FRAMES.items() if stated in spellings), stated)


def _is_descriptive(key: str, value: str | float) -> bool:
    if key == "OBJECT":  # healpy keeps the layout here, others the name of what was observed
        return value not in ("FULLSKY", "PARTIAL")
    writable = "=" not in key and (isinstance(value, str | int) or math.isfinite(value))
    return writable and not _LAYOUT_KEY.fullmatch(key)
