"""The whole training step and the pyramid start: Triton against the CPU path."""

import numpy as np
import pytest
import torch

from fasthp.fitting.direct import DirectMethod
from fasthp.fitting.feed import Slots, Tiles
from fasthp.fitting.methods import THOROUGH, LearnedMethod, LevelFit
from fasthp.fitting.settings import Settings
from fasthp.fitting.step import PyramidStep, Sampler
from fasthp.kernels.operands import FIXED_POINT_UNIT
from fasthp.models.pyramid import PyramidArchitecture, PyramidModel
from fasthp.ops.backend import cpu_backend
from fasthp.ops.cpu import wide as cpu_wide
from fasthp.sphere.grids import Healpix, LatLon
from fasthp.sphere.levels import EquirectLevels, HealpixLevels, LongitudeSpan

CPU = torch.device("cpu")
NARROW = PyramidArchitecture(levels=HealpixLevels((2, 4, 8)), features=3, width=64, depth=2, outputs=2, skip=True)
PAPER = PyramidArchitecture(levels=HealpixLevels((2, 4)), features=2, width=256, depth=4, outputs=1, skip=False)
TIMED = PyramidArchitecture(
    levels=EquirectLevels((90.0, -90.0), LongitudeSpan(), ((5, 8), (9, 16))),
    features=2,
    width=64,
    depth=2,
    outputs=1,
    skip=False,
    timed=True,
)


def twins(architecture, triton):
    """Return the same model and tiles for the CPU path and for Triton."""
    original = PyramidModel(architecture, CPU).randomise(0)
    original.table.normal_(0, 0.3)
    original.network.layers(original.weights)[-1].normal_(0, 0.1)
    values = torch.randn(architecture.outputs, 4, 256)
    values[:, :, ::9], values[:, -1] = np.nan, np.nan
    for backend, device in (cpu_backend(), CPU), triton:
        model = PyramidModel(architecture, device).load(original.tensors())
        model.backend = backend
        tiles = Tiles(torch.tensor([0, 5, 11, 0], device=device), values.to(device), Healpix(16))
        if architecture.timed:
            tiles = tiles._replace(grid=LatLon.cell_centred(32, 48), times=torch.tensor([-1.0, 1.0], device=device))
        yield model, tiles


def assert_near(found, expected, tolerance):
    assert (found.cpu() - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("architecture", "batch_size", "deterministic"),
    [(NARROW, 768, False), (NARROW, 768, True), (PAPER, 769, False), (TIMED, 768, False)],
)
def test_whole_step(triton, monkeypatch, architecture, batch_size, deterministic):
    monkeypatch.setattr(cpu_wide, "TRAINING_DTYPE", torch.float32)
    outcomes = []
    for model, tiles in twins(architecture, triton):
        method = DirectMethod if architecture.skip else LearnedMethod
        recipe = method(architecture, Settings(batch_size=batch_size, lr=1e-3), tiles.grid, model.device).recipe(768)
        sampler, start = Sampler(tiles, 3, recipe.tile, batch_size), model.grid.cpu().clone()
        sampler.shuffle(Slots(0, 3), [0])
        step = PyramidStep(model, recipe, sampler, deterministic=deterministic)
        step.differentiate()
        unit = 1 if step.grid.gradients.is_floating_point() else FIXED_POINT_UNIT
        gradients = step.grid.gradients.cpu() * unit, step.network.gradients.cpu().clone()
        step.update()  # at rate 0: it only clears the gradients
        for _ in range(3 if triton[1].type == "cuda" else 1):  # on a GPU: launched, captured, replayed
            step(1.0)
        outcomes.append((*gradients, step.take_squared_error().cpu(), model.grid.cpu() - start))
    for found, expected, tolerance in zip(outcomes[1], outcomes[0], (0.03, 0.03, 1e-3, 0.1), strict=True):
        assert_near(found, expected, tolerance)


@pytest.mark.parametrize("deterministic", [False, True])
def test_sweeps(triton, deterministic):
    grids = []
    for model, tiles in twins(NARROW, triton):
        LevelFit(model, 2, deterministic, lambda _: None).sweep(tiles, THOROUGH)
        grids.append(model.grid.cpu())
    assert_near(grids[1], grids[0], 1e-4)


@pytest.mark.parametrize(("tile", "batch_size"), [(256, 512), (256, 100), (1, 333), (1, 10**6)])
def test_a_pass_draws_every_pixel_once(device, tile, batch_size):
    ids = torch.tensor([9, 9, 1, 4, 5, 7, 8, 0], device=device)
    values = (ids[:, None] * 256 + torch.arange(256, device=device)).float()[None]
    values[:, -1] = np.nan
    sampler = Sampler(Tiles(ids, values, Healpix(16)), 6, tile, batch_size)
    sampler.shuffle(Slots(2, 7), [3])
    drawn = []
    for _ in range(sampler.steps):
        tiles, (targets,) = sampler.draw()
        pixels = (tiles[:, None] * sampler.tile + torch.arange(sampler.tile, device=device)).flatten()
        assert torch.equal(pixels[~targets.isnan()], targets[~targets.isnan()].long())
        drawn.append(targets[~targets.isnan()])
    assert torch.equal(torch.cat(drawn).sort().values, values[0, 2:7].flatten())
