"""A whole visit, in Chromium."""

import healpy as hp
import numpy as np
import pytest
from matplotlib.image import imread

from fasthp import load_field
from fasthp.app import session
from tests.browser import (
    LAPTOP,
    NAME,
    PHONE,
    UNIT,
    colours,
    fits_the_screen,
    panel,
    reading,
    settle,
    type_on_the_map,
    visiting,
)
from tests.report.test_report import weather


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def shows(page, place, text):
    page.locator(place, has_text=text).first.wait_for()


def test_a_whole_visit(app, folder, sky, monkeypatch):
    monkeypatch.setattr(session, "SWEPT_BITS", (16,))
    weather().t.rename(NAME.replace("/", "").replace("<", "a<", 1)).assign_attrs(units=UNIT).to_netcdf("<i>.nc")
    (folder / "broken.fits").write_text("no map")
    with visiting(f"http://{app.address.netloc}/") as open_tab:
        page = open_tab(app.url, **LAPTOP)
        page.get_by_label("Mask").select_option("cut")
        page.locator(".key").wait_for()
        page.get_by_text("More settings").click()
        page.get_by_label("Passes").fill("many")
        shows(page, "#design", "takes a whole number")
        page.get_by_label("Passes").fill("100000")
        shows(page, "#design", "The ratio is to")

        press(page, "Start")
        shows(page, "#status", "training")
        press(page, "Pause")
        shows(page, "#status", "paused")
        paused = app.do("remember")["shown"]
        assert len(np.unique(colours(page, "Result"), axis=0)) > 100  # the field is seen before the fit ends
        assert app.do("remember")["shown"] == paused
        press(page, "Go on")
        app.until(lambda state: state["shown"]["version"] > paused["version"])
        press(page, "Stop")
        shows(page, "#runs", "RMSE")
        shows(page, "#curve", "neighbour mean")
        assert all(float(text.split()[0]) > 0 for text in page.locator("#errors dd").all_text_contents())

        press(page, "Export…")
        page.locator("#save-result input").fill("broken.fits")
        page.locator("#save-result button").click()
        shows(page, "#save-result", "must end in .safetensors")
        page.locator("#save-result input").fill("m.safetensors")
        for form in "#save-result", "#save-report":
            page.locator(f"{form} > button").click()
            shows(page, form, "Saved")
        page.locator("#save-result > button").click()
        press(page, "Replace it")
        shows(page, "#save-result", "Saved")
        with page.expect_download() as picture:
            press(page, "Download")
        assert imread(picture.value.path(), "png").std() > 0.1 and (folder / "demo_sky-1.html").exists()
        assert "--mask cut" in page.locator("#command").text_content()
        page.keyboard.press("Escape")

        field = load_field("m.safetensors", "cpu")
        type_on_the_map(page, "ArrowUp", "ArrowUp", "ArrowUp", "ArrowRight", *"+" * 9)
        lon, lat, value = reading(page, "Result")
        assert lat > 20 and value == pytest.approx(field.sample(lon=lon, lat=lat), abs=0.3)
        pixel = hp.ang2pix(32, lon, lat, nest=True, lonlat=True)
        assert reading(page, "Original")[2] == pytest.approx(sky[pixel], abs=0.6)
        page.get_by_role("button", name="Fit colours").press("Enter")
        pixels, shades = (len(np.unique(colours(page, layer), axis=0)) for layer in ("Original", "Result"))
        assert pixels < 12 and shades > 30
        type_on_the_map(page, "0")
        assert np.isnan(reading(page, "Result")[2])
        page.get_by_role("button", name="Fill gaps").press("Enter")
        type_on_the_map(page, "0")
        assert np.isfinite(reading(page, "Result")[2])
        plain = colours(page, "Original")
        press(page, "Relief")
        assert (colours(page, "Original") != plain).mean() > 0.5
        press(page, "Flat")

        with page.expect_response(lambda sent: "remember" in sent.url and '"epochs":"2"' in sent.request.post_data):
            page.get_by_label("Passes").fill("2")
        press(page, "Sweep sizes")
        app.until(lambda state: [run["status"] for run in state["runs"]] == ["finished"] * 3)
        shows(page, "#comparison", "compressor")
        assert page.locator("#comparison .scatterlayer .point").count() == 3

        phone = open_tab(app.url, **PHONE)
        assert phone.locator("#runs li").count() == 3 and phone.get_by_label("Passes").input_value() == "2"
        assert phone.get_by_role("button", name="Flat", pressed=True).count() == 1
        page.close()
        press(phone, "Open…")
        phone.locator("#entries").get_by_text("broken.fits").tap()
        shows(phone, "#files-status.wrong", "broken.fits")
        phone.locator("#entries").get_by_text("<i>.nc").tap()
        shows(phone, "#name", "<i>.nc")
        phone.get_by_role("slider", name="time").press("End")
        shows(phone, "#sliders", "2024-02-29T12:00")
        panel(phone, "Original").locator(".stage").tap()
        assert reading(phone, "Original") == pytest.approx((0, 0, 85 + np.cos(0.6)), abs=1)
        assert UNIT in panel(phone, "Original").text_content() and "<img" in phone.locator("#choices").text_content()

        box = panel(phone, "Original").locator(".stage").bounding_box()
        x, y, fingers = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, phone.context.new_cdp_session(phone)
        for kind, apart in ("Start", 20), ("Move", 40), ("Move", 80), ("End", 0):
            points = [{"x": x + side * apart, "y": y, "id": side + 1} for side in (-1, 1) if apart]
            fingers.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        settle(phone)
        assert phone.evaluate("viewer.view.zoom") > 2 and fits_the_screen(phone)
        assert phone.locator("#runs li").count() == 3
