"""How a model is trained, and how far its training has come."""

from dataclasses import dataclass, field

from fasthp.kernels.operands import Adam


@dataclass(frozen=True)
class Recipe:
    tile: int  # neighbouring pixels that are drawn together
    batch_size: int
    grid: Adam
    network: Adam
    relative: bool = False  # whether the rates and the loss's scale are in units of the error that the start left
    loss_scale: float = 1.0
    stalls: int = 1  # passes without progress that end an open-ended fit
    repeats: int = 1  # passes over each window of a streamed map, while it is on the device
    # How long to train if the user does not say. With neither, it is until the error stops falling.
    epochs: int | None = None
    steps: int | None = None


@dataclass
class Position:
    window: int = 0  # its index in the feed
    step: int = 0  # in this window
    start_error: float | None = None
    errors: list[float] = field(default_factory=list)  # of each pass as it trained, in standard deviations
    stalls: int = 0
    passes: float = 0  # over the map
