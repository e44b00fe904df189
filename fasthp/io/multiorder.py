"""Multi-order (NUNIQ) maps, whose cells differ in size, made flat."""

import numpy as np

from fasthp.errors import InputError

DEFAULT_MAX_NSIDE = 512
_FIRST_UNIQ = 4 ** np.arange(1, 32)  # of each order from 0 to 30: uniq = 4^(order + 1) + pixel


def split_uniq(uniq: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's order, and its NESTED pixel at that order."""
    if uniq.dtype.kind not in "iu" or not len(uniq) or uniq.min() < 4:
        raise InputError("the UNIQ column does not hold multi-order cell numbers")
    uniq = uniq.astype(np.int64)
    orders = np.searchsorted(_FIRST_UNIQ, uniq, side="right") - 1
    return orders, uniq - _FIRST_UNIQ[orders]


def flatten(orders: np.ndarray, pixels: np.ndarray, values: np.ndarray, nside: int) -> np.ndarray:
    """Return a full-sky NESTED map: in each pixel, the mean by area of the cells that have a value there."""
    flat_order = nside.bit_length() - 1
    total, area = np.zeros((2, 12 * nside**2))
    known = ~np.isnan(values)
    for order in np.unique(orders[known]).tolist():
        chosen = known & (orders == order)
        finer_by = max(order - flat_order, 0)
        children = 4 ** max(flat_order - order, 0)
        rows, share = pixels[chosen] >> 2 * finer_by, 0.25**finer_by
        np.add.at(total.reshape(-1, children), rows, values[chosen, None] * share)
        np.add.at(area.reshape(-1, children), rows, share)
    with np.errstate(invalid="ignore"):  # 0 / 0 is the NaN of a pixel with no value
        return np.divide(total, area, out=total)
