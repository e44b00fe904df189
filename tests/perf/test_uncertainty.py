"""The targets for noise and gaps, on the benchmark's own tasks at a small size."""

from types import SimpleNamespace

import pytest

from perf import uncertainty


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.delenv("FASTHP_DATA", raising=False)

    def run(section, *arguments):
        rows = {}
        section(SimpleNamespace(add=lambda _, case, *__, **figures: rows.update({case: figures})), "cpu", *arguments)
        return rows

    return run


def test_denoising_is_near_to_the_wiener_filter(measure, monkeypatch):
    monkeypatch.setattr(uncertainty, "QUIETEST", {"": 17.0})
    rows = measure(uncertainty.denoising, 16)
    assert 0.99 < rows["fasthp"]["ratio"] < 1.06 < rows["smoothed, best beam"]["ratio"]
    assert abs(rows["fasthp"]["within_68"] - 68) < 4 and abs(rows["fasthp"]["within_95"] - 95) < 3


def test_realisations_have_the_power_that_a_smooth_fill_lacks(measure):
    rows = measure(uncertainty.realisations, 32, 1)
    smooth = rows["smooth fill"]["shares"]
    assert sum(smooth) / len(smooth) < 0.87
    for found in rows["realisation"], rows["realisation with --spectrum"]:
        assert abs(sum(found["shares"]) / len(smooth) - 1) < 0.04
        assert abs(found["within_68"] - 68) < 6 and abs(found["within_95"] - 95) < 4


def test_a_draw_is_near_to_an_exact_one(measure, monkeypatch):
    monkeypatch.setattr(uncertainty, "DRAWS", 2)
    rows = measure(uncertainty.exactness, 8)
    found = rows["realisation with --spectrum"]
    assert found["miss"] < 0.45 and 0.7 < found["scatter"] < 1.4
    assert rows["realisation"]["miss"] < rows["smooth fill"]["miss"]


def test_pure_e_leaks_little_b(measure):
    rows = measure(uncertainty.leakage, 32)
    assert rows["smooth fill"]["worst"] < 0.5 and rows["realisation"]["worst"] < 0.5
