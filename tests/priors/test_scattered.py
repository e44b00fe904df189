"""Scattered points, against the field that they sample and against SciPy."""

import healpy as hp
import numpy as np
import pytest
from scipy.interpolate import RBFInterpolator

from fasthp import fit_field
from perf.scattered import FIELDS, LAYOUTS, stations, uniform, waves


def fitted(vectors, values, **settings):
    """Return the field as a function of unit vectors."""
    field = fit_field(stations(*hp.vec2ang(vectors, lonlat=True), values), device="cpu", **settings)

    def sample(places):
        lon, lat = hp.vec2ang(places, lonlat=True)
        return field.sample(lon=lon, lat=lat, fill_gaps=True)

    return sample


@pytest.mark.parametrize(
    ("layout", "kind", "most"),
    [("uniform", "smooth", 0.5), ("regional", "smooth", 0.5), ("clustered", "rough", 1.02), ("uniform", "noisy", 0.4)],
)
def test_points_are_as_accurate_as_thin_plates(layout, kind, most):
    (places, area), (highest, noise), random = LAYOUTS[layout], FIELDS[kind], np.random.default_rng(0)
    given, asked, truth = places(1500, random), places(1000, random), waves(highest / np.sqrt(area / 1500))
    values = truth(given) + noise * random.standard_normal(len(given))
    ours, theirs = (
        np.std(field(asked) - truth(asked)) for field in (fitted(given, values), RBFInterpolator(given, values, 30))
    )
    assert ours < most * theirs


@pytest.mark.parametrize("count", [1, 2, 3, 13, 36, 37])
def test_a_few_points_give_a_field_through_them_and_within_reach_of_their_range(count):
    random = np.random.default_rng(count)
    given = uniform(count, random)
    field = fitted(given, 5 + given[:, 2])
    np.testing.assert_allclose(field(given), 5 + given[:, 2], atol=0.05)
    assert np.abs(field(uniform(500, random)) - 5).max() < 1.3


def test_a_void_joins_its_shores():
    places = uniform(6000, np.random.default_rng(0))
    caps = places[np.abs(places[:, 2]) > 0.8]
    meridian = hp.ang2vec(np.linspace(0.7, np.pi - 0.7, 100), np.ones(100))
    values = fitted(caps, np.sign(caps[:, 2]))(meridian)
    assert np.abs(values).max() < 1.05 and np.abs(values[49:51]).max() < 0.1
    assert np.abs(np.diff(values)).max() < 0.08


def test_repeated_places_and_points_on_one_line_are_averaged():
    lon = np.repeat(np.linspace(10, 50, 60), 2)
    line = hp.ang2vec(lon, np.zeros(120), lonlat=True)
    field = fitted(line, np.sin(lon / 8) + np.tile([-1, 1], 60))
    np.testing.assert_allclose(field(line), np.sin(lon / 8), atol=0.02)


def test_points_count_by_their_inverse_variance():
    random = np.random.default_rng(0)
    given, truth = uniform(1200, random), waves(6)
    deviations = np.where(random.random(1200) < 0.5, 0.02, 1.0)
    values = truth(given) + deviations * random.standard_normal(1200)
    variance = stations(*hp.vec2ang(given, lonlat=True), deviations**2)
    weighted, equal = (np.std(fitted(given, values, variance=v)(given) - truth(given)) for v in (variance, None))
    assert weighted < 0.3 * equal
