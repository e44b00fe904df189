"""Look at a map, watch it being fitted, and compare sizes, in the browser."""

import argparse
import os
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from fasthp.cli.parser import Parser
from fasthp.errors import InputError, require_integer

DEMO_HOLES = 40


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("app", __doc__)
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help="any input, a model or an .fhz file (default: a simulated sky)"
    )
    parser.add_argument("--port", type=int, default=0, metavar="N", help="on 127.0.0.1 (default: any that is free)")
    parser.add_argument("--no-browser", action="store_true", help="only print the URL")
    parser.add_argument("--device", metavar="cpu|cuda[:N]", help="default: the GPU if there is one")
    parser.run(_app, argv)


def _app(arguments: argparse.Namespace) -> None:
    require_integer("the port", arguments.port, 0, 65535)
    if find_spec("aiohttp") is None:
        raise InputError("the app needs aiohttp: install fasthp with its extra `app`")

    import asyncio
    import tempfile
    import webbrowser

    from fasthp.app.server import serve
    from fasthp.app.session import Session
    from fasthp.ops.backend import resolve_device

    def ready(url: str) -> None:
        print(url, "Press Ctrl-C to end the app. Runs that are not saved by then are lost.", sep="\n", flush=True)
        if not arguments.no_browser:  # a browser in the terminal would keep the server waiting
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    device = resolve_device(arguments.device)
    with tempfile.TemporaryDirectory(prefix="fasthp-app-", ignore_cleanup_errors=True) as scratch:
        session = Session(Path.cwd(), Path(scratch), write_demo_sky, device, arguments.file)
        ended = asyncio.run(serve(session, arguments.port, ready))
    if not ended:
        os._exit(0)  # what is still running writes only to the scratch folder, and Python would wait for it


def write_demo_sky(path: Path) -> None:
    """Write the sky of `fasthp fit --demo`, and a column that cuts out a band and some holes."""
    import healpy
    import numpy as np

    from fasthp.cli.demo import NSIDE, simulate_sky

    sky = simulate_sky(NSIDE, 0)
    kept = np.abs(healpy.pix2vec(NSIDE, np.arange(len(sky)), nest=True)[2]) > 0.08
    for centre in np.random.default_rng(0).normal(size=(DEMO_HOLES, 3)):
        kept[healpy.query_disc(NSIDE, centre, np.radians(2.5), nest=True)] = False
    columns = {"column_names": ["temperature", "cut"], "column_units": ["uK", ""], "dtype": [np.float32, np.uint8]}
    healpy.write_map(path, [sky, kept], nest=True, coord="G", **columns)
