"""What a fit reports."""

import math
from dataclasses import dataclass

from fasthp.io.files import format_size


@dataclass(frozen=True)
class WorstRegion:
    """The patch of about 15 degrees whose RMSE is the largest share of its own standard deviation."""

    share: float
    lon: float
    lat: float
    level: str = ""  # of a variable that has axes


@dataclass(frozen=True)
class FieldScore:
    """Errors in the field's own unit, and PSNR in dB. The held-out figures are None without a held-out share."""

    unit: str
    valid_pixels: int
    missing_pixels: int
    rmse: float | None
    psnr: float | None
    holdout_rmse: float | None
    holdout_psnr: float | None
    baseline_rmse: float | None  # of the neighbour mean, on the held-out pixels
    baseline_psnr: float | None
    worst_region: WorstRegion | None  # None for a field that gives back its pixels
    chi_square: float | None = None  # of the data against the denoised map, in a fit with variances
    noisy_pixels: int | None = None
    expected_chi_square: float | None = None  # fewer than those pixels, by what the estimate took from them


@dataclass(frozen=True)
class Summary:
    device: str
    device_name: str
    backend: str
    encoding: str
    architecture: list[str]
    values: list[str]  # what they were taken for
    nside_grid: int | None
    parameters: int
    model_bytes: int
    streamed: bool
    samples: int
    read_seconds: float  # of the first pass, which surveys the map
    train_seconds: float  # from the start to the finished model
    pass_errors: list[float]  # in standard deviations
    fields: dict[str, FieldScore]

    def lines(self) -> list[str]:
        work = f"no training passes: the fit took {self.train_seconds:.2f} s"
        if self.samples:
            speed = f"{self.samples / self.train_seconds / 1e6:,.2f} M samples/s"
            work = f"training: {self.samples:,} samples in {self.train_seconds:.2f} s, {speed}"
        return [
            *(line for name, score in self.fields.items() for line in _score_lines(name, score)),
            *self.values,
            *self.architecture,
            f"model: {self.parameters:,} parameters, {format_size(self.model_bytes)}",
            f"{work} ({self.backend})",
        ]


def psnr(span: float, rmse: float | None) -> float | None:
    """Return the peak signal-to-noise ratio in dB, or None where it is undefined."""
    if not span or rmse is None:
        return None
    return 20 * math.log10(span / rmse) if rmse else math.inf


def _score_lines(name: str, score: FieldScore) -> list[str]:
    def error(rmse: float | None, decibels: float | None) -> str:
        return f"RMSE {rmse:.4g} {score.unit}".rstrip() + (
            "" if decibels in (None, math.inf) else f", PSNR {decibels:.2f} dB"
        )

    missing = f" ({score.missing_pixels:,} pixels missing or masked)" if score.missing_pixels else ""
    lines = [f"{name}: {error(score.rmse, score.psnr)} on trained pixels{missing}"]
    if score.chi_square is not None and score.noisy_pixels and score.expected_chi_square is not None:
        found, expected = (value / score.noisy_pixels for value in (score.chi_square, score.expected_chi_square))
        lines.append(f"{name}: chi-square {found:.3f} a pixel, where right variances would give {expected:.3f}")
    elif worst := score.worst_region:
        place = f"around longitude {worst.lon:.0f}, latitude {worst.lat:.0f}" + f", {worst.level}" * bool(worst.level)
        lines.append(f"{name}: at worst {100 * worst.share:.3g}% of a region's own spread, {place}")
    if score.holdout_rmse is not None and score.baseline_rmse is not None:
        verdict = ": it beats this model" if score.baseline_rmse < score.holdout_rmse else ""
        lines.append(f"{name}: {error(score.holdout_rmse, score.holdout_psnr)} on held-out pixels")
        lines.append(f"{name}: {error(score.baseline_rmse, score.baseline_psnr)} by the mean of neighbours{verdict}")
    return lines
