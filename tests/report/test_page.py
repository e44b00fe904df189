"""The report's page in a real browser, offline."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from fasthp import write_report
from tests.browser import NAME, PHONE, UNIT, colours, fits_the_screen, panel, reading, type_on_the_map, visiting

GREY = [153] * 3


def test_the_page_is_true_offline_by_keyboard_and_on_a_phone(tmp_path):
    times = pd.date_range("2024-02-28", periods=2)
    axes = {"time": times, "lat": np.linspace(-90, 90, 91), "lon": np.arange(0, 360, 2)}
    east = np.cos(np.radians(axes["lon"])) + np.zeros((2, 91, 1))
    east[:, 40:51, np.arange(-5, 6)] = np.nan
    truth = xr.DataArray(east, axes, name=NAME, attrs={"units": UNIT})
    noise = 0.1 * np.random.default_rng(0).normal(size=east.shape)
    figures = write_report(truth, truth.copy(data=east + noise), tmp_path / "r.html")
    with visiting("file:") as open_tab:
        page = open_tab((tmp_path / "r.html").as_uri(), offline=True, **PHONE)
        page.wait_for_selector("body[aria-busy=false]")
        assert page.locator("#errors tbody tr > *").all_text_contents()[:2] == [NAME, UNIT]
        assert page.locator("#field-1").text_content() == NAME
        assert json.loads(page.locator("#figures").text_content()) == figures
        assert page.locator("figure .js-plotly-plot .trace").count() == 1 + 2 + 3 + 3 + 1
        by_time = page.locator("figure", has_text="Error by time")
        assert "Feb 28" in by_time.text_content() and "maximum" in by_time.text_content()

        red, green, _ = colours(page, "Error").T
        assert (red > green).mean() == pytest.approx((red < green).mean(), abs=0.05)  # the error's mean is zero
        assert page.locator(".key").is_visible() and UNIT in panel(page, "Error").locator(".bar").get_attribute(
            "aria-label"
        )

        page.get_by_role("button", name="Globe").tap()
        type_on_the_map(page, "ArrowRight", "ArrowRight", "ArrowUp", "ArrowUp")
        lon, lat, value = reading(page, "Original")
        assert lon > 15 and lat > 15 and value == pytest.approx(np.cos(np.radians(lon)), abs=0.02)
        assert reading(page, "Error")[2] == pytest.approx(reading(page, "Result")[2] - value, abs=0.01)
        type_on_the_map(page, "0", *"+" * 8)
        assert np.isnan(reading(page, "Result")[2]) and (colours(page, "Result") == GREY).all()

        assert fits_the_screen(page) and all(cell.is_visible() for cell in page.locator("#errors td").all())
        assert page.evaluate("[...document.querySelectorAll('.chart')].every(chart => !chart.layout.dragmode)")
