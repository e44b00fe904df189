"""Realisations and standard errors of a model, as a new model on its map's own grid."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fasthp.errors import InputError, require_integer
from fasthp.io.meaning import Meaning
from fasthp.io.source import MapInfo, check_columns
from fasthp.models.coverage import Coverage, own_pixels
from fasthp.models.file import Contents
from fasthp.models.interpolant import InterpolantArchitecture
from fasthp.models.model import Keyframe, Motion, Normalisation, scale_times
from fasthp.models.noise import ColumnNoise
from fasthp.models.quantities import Components, Quantity
from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import runs_of_cells
from fasthp.priors.covariance import Spectrum
from fasthp.priors.motion import motion_level
from fasthp.priors.realisations import Cells, Gaps, Spread, noisy_spread
from fasthp.priors.smoothness import Tick
from fasthp.priors.spectrum import blended, check_spacing
from fasthp.sphere.grids import Healpix, Scattered
from fasthp.sphere.levels import EquirectLevels, HealpixLevels, Levels

SUFFIX = "_STD"
FEWEST_VALUES = 12  # from which a spectrum is estimated
MOST_CELLS = 1 << 26  # without a value, or with a noisy one: each takes about 250 bytes
NOTE = "a random realisation that agrees with the data, with seed {}: not an estimate"


def with_uncertainty(
    contents: Contents,
    *,
    realisation: int | None = None,
    errors: bool = False,
    spectrum: str | Path | ArrayLike | None = None,
    tick: Tick = lambda: None,
) -> Contents:
    """Return a model that is a draw with the seed `realisation`, or with `errors` has the columns NAME_STD, or both.

    `spectrum` is a file that healpy reads, or its rows: TT, and for Q and U also EE and BB, in the map's unit squared.
    """
    if realisation is None and not errors:
        if spectrum is not None:
            raise InputError("--spectrum is for --realisation and --errors: give one of them")
        return contents
    if realisation is not None:
        require_integer("the realisation's seed", realisation, 0, 2**63 - 1)
    work = _Work(contents, None if realisation is None else int(realisation), errors, _read_spectrum(spectrum), tick)
    with torch.no_grad():
        keyframes = [work.keyframe(*source) for source in _keyframes(contents)]
    predictor, count = contents.predictor, len(contents.info.columns)
    series = contents.info.times if len(keyframes) > 1 else None
    times = [series.values[step] for step, *_ in _keyframes(contents)] if series else ()
    added = [Meaning("total" if meaning.kind == "total" else "continuous", 0.0) for meaning in contents.meanings]
    info = _described(contents.info, work.seed, errors)
    return replace(
        contents,
        info=info,
        predictor=replace(
            predictor,
            keyframes=keyframes,
            times=times,
            motion=work.motion(len(keyframes) - 1) if len(keyframes) > 1 else None,
            still=(*predictor.still, *range(count, count + work.added)),
        ),
        coverages=[Coverage(info.without_times(), coverage.runs * (1 + errors)) for coverage in contents.coverages],
        precision="float32",
        meanings=[*contents.meanings, *added[: work.added]],
        noise=(),
    )


def _keyframes(contents: Contents) -> Iterator[tuple[int, Keyframe, Tensor | None]]:
    """Yield each step that has a model, that model, and its time as the model takes it."""
    predictor, times = contents.predictor, contents.info.times
    if times is not None and contents.architecture.timed:
        moments = torch.tensor(times.values, dtype=torch.float64, device=predictor.keyframes[0].model.device)
        for step, moment in enumerate(scale_times(moments, predictor.times)):
            yield step, predictor.keyframes[0], moment
        return
    steps = [step for step, coverage in enumerate(contents.coverages) if any(coverage.counts)]
    if times is not None and len(predictor.keyframes) > 1:
        steps = [times.values.index(time) for time in predictor.times]
    yield from ((step, keyframe, None) for step, keyframe in zip(steps, predictor.keyframes, strict=False))


def _read_spectrum(spectrum: str | Path | ArrayLike | None) -> np.ndarray | None:
    if spectrum is None:
        return None
    import healpy

    name = str(spectrum) if isinstance(spectrum, str | Path) else "the spectrum"
    if isinstance(spectrum, str | Path) and not Path(spectrum).is_file():
        raise InputError(f"{name}: no such file")
    try:
        rows = np.array(healpy.read_cl(name) if isinstance(spectrum, str | Path) else spectrum, np.float64, ndmin=2)
    except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{name} is not a table of C_l ({str(error).partition(chr(10))[0]})") from None
    if rows.ndim > 2 or rows.shape[1] < 3 or not (np.isfinite(rows).all() and (rows[:3] >= 0).all() and rows.any()):
        raise InputError(f"{name} must hold rows of C_l from l = 0, which are finite, not negative and not all zero")
    return rows


def _described(info: MapInfo, seed: int | None, errors: bool) -> MapInfo:
    if errors:
        names = {name for column in info.columns for name in (column.name, column.title)}
        if taken := sorted(names & {name + SUFFIX for name in names}):
            raise InputError(f"--errors would add {taken[0]}, which the model has already: fit without that field")
        check_columns(2 * len(info.columns))
        added = (
            replace(c, name=c.name + SUFFIX, title=c.title and c.title + SUFFIX, dtype=c.float_dtype.name)
            for c in info.columns
        )
        info = replace(info, columns=(*info.columns, *added))
    if seed is None:
        return info
    if info.dataset:
        attributes = info.dataset["attributes"] | {"realisation": NOTE.format(seed)}
        return replace(info, dataset=info.dataset | {"attributes": attributes})
    return replace(info, cards=info.cards | {"REALISAT": NOTE.format(seed).partition(",")[0], "REALSEED": seed})


class _Work:
    """Makes the new model's keyframes. Their outputs are the columns, their errors, and then the pairs' third ones."""

    def __init__(
        self, contents: Contents, seed: int | None, errors: bool, spectrum: np.ndarray | None, tick: Tick
    ) -> None:
        self.contents, self.seed, self.errors, self.spectrum, self.tick = contents, seed, errors, spectrum, tick
        info, shape = contents.info, contents.architecture
        self.count, self.device = len(info.columns), contents.predictor.keyframes[0].model.device
        self.added, self.level = self.count * errors, _own_level(contents)
        self.quantities = Quantity.all_of(self.count, contents.predictor.pairs)
        linear = (*getattr(shape, "linear", ()), *range(self.count, self.count + self.added))
        self.shape = InterpolantArchitecture(level=self.level, outputs=shape.outputs + self.added, linear=linear)
        self._kept = [*range(self.count), *range(self.count + self.added, self.shape.outputs)]  # the model's own
        self._gaps: Gaps | None = None
        self._check()

    def _check(self) -> None:
        contents, labels = self.contents, self.contents.info.labels
        _described(contents.info, self.seed, self.errors)
        check_spacing(self.spacing)
        if "detail" in contents.architecture.pyramids:
            raise InputError("--realisation and --errors work on a map's own grid: fit without --upsample")
        if contents.training.get("scattered"):
            raise InputError("--realisation and --errors need a model of a map, not one of scattered points")
        for column, meaning in enumerate(contents.meanings):
            gaps = any(coverage.counts[column] < contents.info.npix for coverage in contents.coverages)
            if meaning.kind in ("class", "angle") and gaps:
                raise InputError(f"{labels[column]} holds {meaning.kind} values, whose gaps have no draw and no error")
        if self.spectrum is None:
            return
        spins = [quantity.spin for quantity in self.quantities]
        if contents.noise or 1 in spins or spins.count(0) > 1 or spins.count(2) > 1:
            raise InputError("--spectrum is for one field, with or without Q and U, that was fitted with no --variance")
        if 2 in spins and len(self.spectrum) < 3:
            raise InputError("for Q and U, --spectrum must hold TT, EE and BB")

    @property
    def spacing(self) -> float:
        assert not isinstance(self.contents.info.grid, Scattered)
        return self.contents.info.grid.spacing

    def keyframe(self, step: int, source: Keyframe, time: Tensor | None) -> Keyframe:
        model, deviations = self.shape.build(self.device), [0.0] * self.count
        table = model.grids["grid"].table

        def normalisation() -> Normalisation:
            own = source.normalisation.means, source.normalisation.scales
            return Normalisation(*((*old[: self.count], *deviations[: self.added], *old[self.count :]) for old in own))

        for output, row in zip(self._kept, self._outputs(source, time), strict=True):
            table[:, output] = row
        for quantity in self.quantities:
            if self.contents.meanings[quantity.columns[0]].kind in ("class", "angle"):
                continue
            view = Components(quantity, self.count + self.added, self.level, table, normalisation())
            try:
                spread = self._spread(step, view)
            except InputError as error:
                raise InputError(f"{self.contents.info.labels[quantity.columns[0]]}: {error}") from None
            if spread.draw is not None:
                view.write(spread.cells, spread.draw)
            for place, column in enumerate(quantity.order if self.errors else ()):
                own = self.contents.training.get("rmse", [0.0] * self.count)[column] or 0.0
                unit = deviations[column] = math.hypot(spread.deviation, own)
                # An output of zero, which is what a grid on part of the sphere gives elsewhere, is the whole deviation.
                table[:, self.count + column] = own / (unit or 1.0) - 1
                if spread.errors is not None:
                    errors = (spread.errors[place].square() + own**2).sqrt()
                    table[spread.cells, self.count + column] = (errors / (unit or 1.0) - 1).float()
        return Keyframe(model, normalisation())

    def _outputs(self, source: Keyframe, time: Tensor | None) -> Tensor:
        model = source.model.loaded()
        if isinstance(model.architecture, InterpolantArchitecture):
            return model.tensors()["grid"].T
        runs = runs_of_cells(self.level, model.batch_size, self.device)
        parts = [model.predict(run, None if time is None else time.expand(run.size)) for run in runs]
        return torch.cat(parts, 1)[:, : self.level.rings[0].cells]

    def _spread(self, step: int, view: Components) -> Spread:
        quantity, coverage = view.quantity, self.contents.coverages[step]
        own = replace(coverage, runs=coverage.runs[quantity.columns[0] :][:1]).to(self.device)
        runs = runs_of_cells(self.level, self.shape.batch_size(self.device), self.device)
        known = torch.cat([own.at(run)[0] for run in runs])[: self.level.rings[0].cells]
        random = None if self.seed is None else np.random.default_rng([self.seed, step, quantity.columns[0]])
        noise = self.contents.noise[step] if self.contents.noise else {}
        noisy, count = quantity.columns[0] in noise, int(known.sum())
        if count == len(known) and not noisy:
            return Spread(torch.arange(0, device=self.device), None, None, 0.0)
        if count < FEWEST_VALUES:
            raise InputError(f"{count} values are too few for --realisation and --errors")
        if len(known) - count * (not noisy) > MOST_CELLS:
            raise InputError(f"--realisation and --errors are limited to {MOST_CELLS:,} missing or noisy pixels")
        if noisy:
            return self._noisy_spread(view, known, [noise[column] for column in quantity.order], random)
        if self._gaps is None or not torch.equal(known, self._gaps.known):
            self._gaps = Gaps(self.level, known, self.spacing, self.tick)
        given = None if self.spectrum is None else self.spectrum[1:3] if quantity.spin else self.spectrum[:1]
        return self._gaps.spread(view.read, quantity.spin, given, random, errors=self.errors)

    def _noisy_spread(
        self, view: Components, known: Tensor, noise: Sequence[ColumnNoise], random: np.random.Generator | None
    ) -> Spread:
        cells, first = Cells.of(self.level, torch.ones_like(known), self.spacing), noise[0]
        centres, (white, pooling) = first.patches[:, :3].double().numpy(), first.scalars.tolist()
        if len(first.tiles):
            pixels = own_pixels(self.contents.info.grid, view.centres(cells.numbers)).cpu()
            rows = [kept.at_pixels(pixels) for kept in noise]
        else:
            patches = (kept.patches[:, 3].double().exp().numpy() for kept in noise)
            rows = [torch.from_numpy(blended(centres, values)(cells.sites.vectors) ** 2) for values in patches]
        powers = np.stack([kept.powers() for kept in noise])
        unit = math.sqrt((powers * (2 * np.arange(powers.shape[1]) + 1)).sum() / (4 * math.pi) / len(noise)) or 1.0
        variances = (torch.stack(rows, 1).to(self.device) / unit**2).where(known[cells.numbers, None], math.inf)
        spectrum = Spectrum(powers / unit**2, math.exp(white) / unit**2, view.quantity.spin)
        sizes = first.patches[:, 4].double().exp().numpy()
        amplitude = blended(centres, sizes) if (sizes != 1).any() else None
        scatter, errors = noisy_spread(
            cells, variances, spectrum, amplitude, int(pooling), self.spacing, random, self.tick, errors=self.errors
        )
        draw = None if scatter is None else view.read(cells.numbers) + unit * scatter
        return Spread(cells.numbers, draw, None if errors is None else unit * errors, unit)

    def motion(self, count: int) -> Motion:
        """Keep the series' own, if it has any."""
        motion, background = self.contents.predictor.motion, DirectGrid(self.level, self.shape.outputs, self.device)
        if motion is None:
            return Motion([DirectGrid(motion_level(self.level), 3, self.device)] * count, background)
        runs = runs_of_cells(self.level, self.shape.batch_size(self.device), self.device)
        standing = torch.cat([motion.background(run) for run in runs], 1)
        for output, row in zip(self._kept, standing, strict=True):
            background.table[:, output] = row[: len(background.table)]
        return Motion(motion.steps, background)


def _own_level(contents: Contents) -> Levels:
    grid, shape = contents.info.grid, contents.architecture
    assert not isinstance(grid, Scattered)
    if not isinstance(grid, Healpix):
        return EquirectLevels.matching(grid)
    levels = shape.pyramids.get("grid")
    return HealpixLevels((grid.nside,), levels.regions if isinstance(levels, HealpixLevels) else ())
