"""The report's page in a real browser, offline."""

import io
import json
import shutil

import numpy as np
import pytest
import xarray as xr
from matplotlib.image import imread

from fasthp import write_report

NAME = "</script><img src=x onerror=alert(1)><b>$T_1$ {{ 7*7 }} %{x} &amp; 温度"
UNIT = '"><a href="x">K</a><!--'
FLAGS = ["--disable-quic", "--disable-background-networking", "--enable-unsafe-swiftshader"]
CAMERA = "document.querySelector('#globe .js-plotly-plot')._fullLayout.scene._scene.getCamera().eye"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("there is no Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


def colour_in_the_middle(page, box):
    middle = {"x": box["x"] + box["width"] / 2 + 15, "y": box["y"] + box["height"] / 2 + 15, "width": 2, "height": 2}
    return imread(io.BytesIO(page.screenshot(clip=middle)))[0, 0, :3]


def test_the_page_works_offline_and_text_stays_text(browser, tmp_path):
    axes = {"time": [0, 1], "lat": np.linspace(-90, 90, 19), "lon": np.arange(0, 360, 10)}
    east = np.cos(np.radians(axes["lon"])) + np.zeros((2, 19, 1))
    truth = xr.DataArray(east, axes, name=NAME, attrs={"units": UNIT})
    figures = write_report(truth, truth.copy(data=east - 0.1), tmp_path / "r.html")
    page, trouble = browser.new_context(offline=True, viewport={"width": 900, "height": 700}).new_page(), []
    page.set_default_timeout(120_000)  # WebGL is slow without a GPU
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or trouble.append(request.url))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.goto((tmp_path / "r.html").as_uri())

    assert page.locator("#errors tbody tr > *").all_text_contents()[:3] == [NAME, UNIT, "0.1"]
    assert page.locator("#field-1").text_content() == NAME
    assert json.loads(page.locator("#figures").text_content()) == figures
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    assert page.locator("figure .js-plotly-plot .trace").count() == 1 + 2 + 2 + 3 + 1

    page.locator("#globe").scroll_into_view_if_needed()
    box = page.locator("#globe").bounding_box()
    red, _, blue = colour_in_the_middle(page, box)
    assert red > 2 * blue  # the field is highest at longitude 0
    page.locator(".updatemenu-header").click()
    assert page.locator(".updatemenu-dropdown-button").last.text_content() == f"{NAME}: error"[-60:]
    page.locator(".updatemenu-dropdown-button").last.click()
    page.wait_for_function("!document.querySelector('.updatemenu-dropdown-button')")
    red, _, blue = colour_in_the_middle(page, box)
    assert blue > 1.3 * red  # the error is negative

    start, x, y = page.evaluate(CAMERA), box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 120, y, steps=3)
    page.mouse.up()
    page.wait_for_function(f"Math.abs({CAMERA}.y - {start['y']}) > 0.2")
    page.mouse.wheel(0, -300)
    page.wait_for_function(f"Math.hypot(...Object.values({CAMERA})) < {0.97 * np.linalg.norm(list(start.values()))}")
    assert trouble == []
