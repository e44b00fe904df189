"""Chromium, for the tests of the report and of the app."""

import io
import shutil
from base64 import b64decode
from contextlib import contextmanager

import numpy as np
import pytest
from matplotlib.image import imread

NAME = "</script><img src=x onerror=alert(1)><b>$T_1$ {{ 7*7 }} %{x} &amp; 温度"
UNIT = '"><a href="x">K</a><!--'
FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-gpu"]
LAPTOP = {"viewport": {"width": 1000, "height": 700}}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@contextmanager
def visiting(home):
    """Yield a function that opens a tab. No tab may log an error, open an alert, or ask for anything beyond `home`."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("there is no Chromium on PATH")
    trouble, allowed = [], ("data:", "blob:", home)

    def open_tab(url, **screen):
        page = browser.new_context(**screen).new_page()
        page.set_default_timeout(240_000)  # the first fit compiles
        page.on("request", lambda request: request.url.startswith(allowed) or trouble.append(request.url))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.goto(url)
        return page

    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield open_tab
        browser.close()
    assert trouble == []


def settle(page):
    """Wait until the first viewer has drawn all that was asked of it."""
    page.wait_for_selector("[aria-busy=false] > .panels")


def panel(page, layer):
    return page.locator(f".panel[data-layer={layer}]").first


def type_on_the_map(page, *keys):
    panel(page, "Result").locator(".stage").focus()
    for key in keys:
        page.keyboard.press(key)


def reading(page, layer):
    """Return the longitude, the latitude and the value that a viewer tells."""
    settle(page)
    words = page.locator(".position").first.text_content().replace("\N{MINUS SIGN}", "-").split()
    angles = [word.rstrip(",").split("°") for word in words[1::2]]
    lon, lat = (float(size) * (-1 if side in ("W", "S") else 1) for size, side in angles)
    value = panel(page, layer).locator("output").text_content().replace("\N{MINUS SIGN}", "-").split()[0]
    return lon, lat, np.nan if value == "missing" else float(value)


def colours(page, layer):
    """Return the red, green and blue of a panel's dots, [n, 3]."""
    settle(page)
    png = panel(page, layer).locator(".map").evaluate("map => map.toDataURL()").partition(",")[2]
    dots = np.rint(255 * imread(io.BytesIO(b64decode(png)))).reshape(-1, 4)
    return dots[dots[:, 3] > 0, :3]


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
