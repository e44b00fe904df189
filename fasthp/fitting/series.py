"""Joining the models of a series' steps by the motion between them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasthp.fitting.methods import MapFit
from fasthp.models.model import Keyframe, Motion, Normalisation, Predictor, add_mean_pattern, common_scales
from fasthp.models.pairs import Pair
from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import pyramid_of
from fasthp.priors.motion import estimate_motion, motion_level, picture_level
from fasthp.priors.smoothness import Tick
from fasthp.sphere.levels import one_level_of


def join_steps(fits: Sequence[MapFit], times: Sequence[float], pairs: Sequence[Pair]) -> Predictor:
    """Return a predictor whose motion is still zero. A step with no value at all is left to be interpolated."""
    steps = [step for step, fit in enumerate(fits) if any(fit.survey.counts)] or [0]
    keyframes = [Keyframe(fits[step].model, _with_borrowed_means(fits, step)) for step in steps]
    if len(keyframes) == 1:
        return Predictor(keyframes, pairs=pairs)
    model = fits[0].model
    levels, most = model.architecture.pyramids["grid"], model.architecture.most_motion_cells
    shifts = [DirectGrid(motion_level(levels, most), 3, model.device) for _ in steps[1:]]
    background = DirectGrid(one_level_of(levels, 1), model.outputs, model.device)
    motion = Motion(shifts, background, background.table.new_zeros(model.outputs))
    return Predictor(keyframes, [times[step] for step in steps], motion, pairs)


def follow_motion(predictor: Predictor, tick: Tick) -> None:
    """Set the predictor's motion."""
    assert predictor.motion is not None
    keyframes, (shifts, background, standing) = predictor.keyframes, predictor.motion
    assert standing is not None
    scales, levels = common_scales(keyframes), keyframes[0].model.architecture.pyramids["grid"]
    pictures = picture_level(levels)

    def picture(step: int) -> Tensor:
        tick()
        return keyframes[step].pattern(pictures, scales)

    add_mean_pattern(background, keyframes, tick)
    cells = torch.arange(pictures.rings[0].cells, device=background.device)
    mean = background(pyramid_of(pictures, background.device).centres(0, cells))
    standing.copy_(estimate_motion(levels, picture, mean, predictor.times, shifts))
    background.table *= standing


def _with_borrowed_means(fits: Sequence[MapFit], step: int) -> Normalisation:
    """A field that is wholly missing at this step takes its mean from the nearest step that has it."""
    own = fits[step].survey
    if all(own.counts):
        return own.normalisation
    by_distance = [fits[other].survey for other in sorted(range(len(fits)), key=lambda other: abs(other - step))]
    lenders = (next((other for other in by_distance if other.counts[place]), own) for place in range(len(own.counts)))
    borrowed = (lender.columns[place].mean for place, lender in enumerate(lenders))
    means = tuple(
        mean if count else other
        for mean, count, other in zip(own.normalisation.means, own.counts, borrowed, strict=True)
    )
    return Normalisation(means, own.normalisation.scales)
