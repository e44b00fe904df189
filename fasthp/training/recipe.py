"""How a model is trained: the batches, the optimisers and when to slow down or stop."""

from dataclasses import dataclass

import torch

from fasthp.io.source import TILE
from fasthp.kernels.operands import Adam
from fasthp.models.network_architecture import AnyArchitecture, NetworkArchitecture
from fasthp.training.settings import FitSettings

STEPS_A_PASS = 48  # at least, so that the network of a small map has steps to learn in
SMALLEST_BATCH = 256
SLOWDOWN = 0.3  # of the rates, each time the error stops falling
PROGRESS = 0.005  # a pass that lowers the error by less than this share has stalled
EXACT = 1e-5  # an error, in standard deviations, that is not worth lowering
MOST_PASSES = 200
NETWORK_BATCH, NETWORK_STEPS = 8192, 1500


@dataclass(frozen=True)
class Recipe:
    tile: int  # neighbouring pixels that are drawn together
    batch_size: int
    grid: Adam
    network: Adam
    loss_scale: float  # in units of the error at the start, as are the rates
    stalls: int  # passes without progress that end an open-ended fit
    repeats: int  # passes over each window of a streamed map, while it is on the device
    steps: int | None = None  # how long to train if no epochs are given; None is until the error stops falling


def largest_batch(architecture: AnyArchitecture, device: torch.device) -> int:
    if device.type == "cuda":
        return 1 << 20
    return 1 << 17 if architecture.skip else 1 << 18


def choose_recipe(settings: FitSettings, architecture: AnyArchitecture, pixels: int, device: torch.device) -> Recipe:
    """Return the recipe for a map of this many pixels."""
    fitting = 1 << max(pixels // STEPS_A_PASS, SMALLEST_BATCH).bit_length() - 1
    if isinstance(architecture, NetworkArchitecture):
        # Their error never stops falling, so they get a budget.
        adam = Adam(settings.lr or architecture.encoding.rate, 0.9, 0.99)
        batch_size = settings.batch_size or min(fitting, NETWORK_BATCH)
        return Recipe(1, batch_size, adam, adam, 1.0, stalls=1, repeats=1, steps=settings.steps or NETWORK_STEPS)
    batch_size = settings.batch_size or min(fitting, largest_batch(architecture, device))
    if architecture.skip:
        # After the pyramid start the problem is nearly quadratic, and a tile brings most of a cell's pixels
        # at once. So the grid needs no momentum, and an epsilon of a typical gradient keeps the few pixels
        # that a tile gives to the cells on its border from moving them as far.
        rate = settings.lr or 0.007
        return Recipe(
            TILE,
            batch_size,
            Adam(rate, 0.0, 0.9, 1.0),
            Adam(rate, 0.9, 0.99),
            1.0,
            stalls=1,
            repeats=4 if settings.epochs else 2,
        )
    adam = Adam(settings.lr or 3e-3, 0.9, 0.99, decay=0.01)
    return Recipe(1, batch_size, adam, adam, 64.0, stalls=3, repeats=1)
