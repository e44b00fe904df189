"""The app's speed, as a visitor in Chromium meets it. Run it twice: the first run compiles."""

import argparse
import io
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from PIL import Image
from playwright.sync_api import Browser, Page, sync_playwright

from fasthp import fit_field
from fasthp.app.budget import HOLDOUT
from fasthp.cli.app import write_demo_sky
from fasthp.fitting.observers import Event
from perf.harness import Results

LAPTOP = 1440, 900
TURNING_SECONDS = 4
NSIDE_GRID = 64  # what the page starts with
# Each script promises figures, timed in the page so that Playwright's own delays do not count.
FIRST_PICTURE = """async () => {
    const began = performance.now();
    $("#start").click();
    while (viewer.panels[1].root.hidden || !viewer.panels[1].values) await sleep(10);
    return (performance.now() - began) / 1000;
}"""
TURNING = """async (seconds) => {
    const began = performance.now(), before = viewer.frames;
    while (performance.now() - began < 1000 * seconds) {
        viewer.move(viewer.projection().dragged(3, 0));
        await sleep(16);
    }
    return (viewer.frames - before) / seconds;
}"""
TRAINING = """async () => {
    const training = () => state.shown?.progress?.stage === "training";
    $("#start").click();
    while (!training()) await sleep(20);
    const began = performance.now(), before = viewer.frames;
    while (training()) await sleep(50);
    return [(1000 * (viewer.frames - before)) / (performance.now() - began), state.shown.rate];
}"""


@contextmanager
def visit(browser: Browser, folder: str, *arguments: str) -> Iterator[Page]:
    """Start the command, and yield its page once the map is drawn."""
    command = [sys.executable, "-m", "fasthp", "app", "--no-browser", "--device", "cpu", *arguments]
    page = browser.new_page(viewport={"width": LAPTOP[0], "height": LAPTOP[1]})
    page.set_default_timeout(0)
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            page.goto(server.stdout.readline().strip())
            settle(page)
            yield page
        finally:
            page.close()
            server.send_signal(signal.SIGINT)


def settle(page: Page) -> None:
    page.wait_for_selector("#stop:disabled")
    page.wait_for_selector("#viewer[aria-busy=false]")


def unwatched_rate(path: Path, passes: int) -> float:
    """Return the samples a second of the same fit, with no app."""
    marks = []

    def note(event: Event) -> None:
        if event.stage == "training":
            marks.append((time.perf_counter(), event.done))

    fit_field(
        path, field="temperature", nside_grid=NSIDE_GRID, holdout=HOLDOUT, epochs=passes, device="cpu", callback=note
    )
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def watch_a_fit(browser: Browser, folder: str, passes: int, results: Results) -> None:
    sky = Path(folder, "sky.fits")
    write_demo_sky(sky)
    unwatched_rate(sky, 1)
    before = unwatched_rate(sky, passes)
    with visit(browser, folder) as page:
        page.wait_for_timeout(3000)  # a visitor looks at the page first
        results.add("app", "first picture after Start", seconds=page.evaluate(FIRST_PICTURE))
        settle(page)
        results.add("app", "turning three globes", frames_a_second=page.evaluate(TURNING, TURNING_SECONDS))
        page.get_by_text("More settings").click()
        page.get_by_label("Passes").fill(str(passes))
        settle(page)
        frames, watched = page.evaluate(TRAINING)
    alone = (before + unwatched_rate(sky, passes)) / 2
    rates = {"watched": watched, "unwatched": alone, "extra_time": alone / watched - 1}
    results.add("app", "training", frames_a_second=frames, **rates)


def take_picture(browser: Browser, folder: str, path: Path) -> None:
    """Save the page after a sweep and a fit, down to its charts, in 256 colours."""
    with visit(browser, folder) as page:
        for button in "#sweep", "#start":
            page.click(button)
            page.wait_for_selector("#stop:enabled")
            settle(page)
        page.locator(".stage").first.press("ArrowUp")
        page.locator(".stage").first.blur()
        page.wait_for_timeout(3000)  # for the charts
        settle(page)
        bottom = page.evaluate("$('#training').getBoundingClientRect().bottom")
        png = page.screenshot(clip={"x": 0, "y": 0, "width": LAPTOP[0], "height": bottom + 10})
    few = Image.open(io.BytesIO(png)).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
    few.save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=Path, metavar="FILE", help="also time the command's start on this map")
    parser.add_argument("--passes", type=int, default=100, help="of the fit that is watched")
    parser.add_argument("--picture", type=Path, metavar="PNG", help="only take the picture of docs/app.md")
    parser.add_argument("-o", "--output", type=Path, help="a JSON file for the figures")
    arguments = parser.parse_args()
    results = Results(arguments.output, torch.device("cpu"))
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        if arguments.picture:
            return take_picture(browser, folder, arguments.picture)
        watch_a_fit(browser, folder, arguments.passes, results)
        if arguments.large:
            began = time.perf_counter()
            with visit(browser, folder, str(arguments.large.resolve())) as page:
                results.add("app", f"{arguments.large.name}, start to picture", seconds=time.perf_counter() - began)
                results.add("app", "turning it", frames_a_second=page.evaluate(TURNING, TURNING_SECONDS))


if __name__ == "__main__":
    main()
