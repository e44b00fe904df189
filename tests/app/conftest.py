"""The app's server, in a thread of the test's own process and in a folder of its own."""

import asyncio
import json
import threading
import time
from http.client import HTTPConnection
from urllib.parse import quote, urlsplit

import healpy as hp
import numpy as np
import pytest
import torch

from fasthp.app.session import Session
from fasthp.cli.demo import simulate_sky


def write_small_sky(path):
    sky = simulate_sky(32, 0)
    kept = np.abs(hp.pix2vec(32, np.arange(len(sky)), nest=True)[2]) > 0.2
    hp.write_map(path, [sky, kept], nest=True, coord="G", column_names=["T", "cut"], column_units=["uK", ""])


class Client:
    """Asks as the page does."""

    def __init__(self, url):
        self.url, self.address = url, urlsplit(url)

    def request(self, path, body=None, *, query=None, **headers):
        connection = HTTPConnection(self.address.netloc)
        target = f"{path}?{self.address.query if query is None else query}"
        connection.request("GET" if body is None else "POST", target, body, headers)
        response = connection.getresponse()
        response.body = response.read()
        connection.close()
        return response

    def ask(self, action, **parts):
        return json.loads(self.request(f"/do/{action}", json.dumps(parts)).body)

    def do(self, action, **parts):
        answer = self.ask(action, **parts)
        assert "error" not in answer, answer["error"]
        return answer["state"]

    def until(self, condition):
        while not condition(state := self.do("remember")):
            assert not any(run["status"] == "failed" for run in state["runs"]), state["runs"]
            time.sleep(0.05)
        return state

    def finished(self):
        return self.until(lambda state: all(run["status"] == "finished" for run in state["runs"]))

    def frame(self, lon, lat, layer, size=0.01, **wanted):
        """Return a layer's values at these places, or the text that is shown instead."""
        state = self.do("remember")
        places = [0] * len(state["map"]["axes"])
        asked = {
            "map": state["map"]["number"],
            "run": state["shown"] and state["shown"]["number"],
            "dots": {"lon": 0, "lat": 0, "size": size},
            "wanted": {"layers": [layer], "variable": 0, "places": places, "step": 0, "fill": False} | wanted,
        }
        offsets = np.stack(np.broadcast_arrays(lon, lat), -1).astype("<f4").tobytes()
        response = self.request("/frame", offsets, query=f"{self.address.query}&asked={quote(json.dumps(asked))}")
        header = json.loads(response.headers["X-Frame"])
        if "error" in header:
            return header["error"]
        return header["texts"].get(layer, np.frombuffer(response.body, f"<f{header['size']}"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "home"


@pytest.fixture
def app(folder, tmp_path_factory):
    pytest.importorskip("aiohttp")
    from fasthp.app.server import Server

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    server = Server(Session(folder, tmp_path_factory.mktemp("scratch"), write_small_sky, torch.device("cpu"), None))
    yield Client(asyncio.run_coroutine_threadsafe(server.start(0), loop).result())
    asyncio.run_coroutine_threadsafe(server.close(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
