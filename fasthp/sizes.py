"""Sizes as users write them."""

import re

from fasthp.errors import InputError

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_size(size: str | int | float) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) *((?:[kmgt]i?)?)b?", str(size).strip().lower())
    if match is None:
        raise InputError(f"cannot read the size {size!r}: write it like 2GB, 1.5GiB or 800MB")
    return int(float(match[1]) * UNITS[match[2]])
