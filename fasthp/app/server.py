"""The app's web server. It listens on 127.0.0.1, and answers only its own page, which knows the token."""

import asyncio
import json
import secrets
import signal
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from aiohttp import web

from fasthp import __version__
from fasthp.app.folder import ExistsError
from fasthp.app.frames import Dots, Wanted
from fasthp.app.runs import explain
from fasthp.app.session import Session
from fasthp.app.state import describe
from fasthp.errors import InputError, explaining_memory_errors, require_choice
from fasthp.fitting.settings import MODELS, PRESETS
from fasthp.models import PRECISIONS
from fasthp.ops.threads import end_team
from fasthp.report.assets import SCRIPTS, asset, page_template, plain

HOST = "127.0.0.1"
PUSH_SECONDS = 0.25  # between states, and so between frames while a fit runs
CLOSING_SECONDS = 2.0
MOST_BODY_BYTES = 1 << 24  # a frame's dots
LAYERS = "Original", "Result", "Error"
_ASSETS = dict.fromkeys(("theme.css", "plotly.js", *SCRIPTS), "fasthp.report")
_ASSETS |= dict.fromkeys(("app.css", "link.js", "looking.js", "dialogs.js", "app.js"), "fasthp.app")
_HEADERS = {
    # Plotly sets styles of its own.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "connect-src 'self'; img-src data: blob:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Server:
    def __init__(self, session: Session) -> None:
        self._session, self._token, self._port = session, secrets.token_urlsafe(24), 0
        self._frames, self._actions = ThreadPoolExecutor(1, "frames"), ThreadPoolExecutor(4, "actions")
        self._work: set[Future[Any]] = set()
        self._sockets: set[web.WebSocketResponse] = set()
        application = web.Application(middlewares=[self._guard], client_max_size=MOST_BODY_BYTES)
        application.add_routes(
            [
                web.get("/", self._page),
                web.get("/assets/{name}", self._asset),
                web.get("/state", self._states),
                web.get("/saved", self._saved),
                web.post("/frame", self._frame),
                web.post("/do/{action}", self._act),
            ]
        )
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.2)

    async def start(self, port: int) -> str:
        """Return the page's URL. Port 0 is any free one."""
        await self._runner.setup()
        await web.TCPSite(self._runner, HOST, port).start()
        self._port = self._runner.addresses[0][1]
        return f"http://{HOST}:{self._port}/?token={self._token}"

    async def close(self) -> bool:
        """Return whether all work has ended. A compression or a report goes on to its end."""
        await asyncio.gather(*(socket.close() for socket in list(self._sockets)))
        await self._runner.cleanup()
        ended = self._session.worker.close(CLOSING_SECONDS)
        for pool in self._frames, self._actions:
            pool.shutdown(wait=False, cancel_futures=True)
        return not wait([work for work in list(self._work) if not work.done()], CLOSING_SECONDS).not_done and ended

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A page elsewhere can send requests to this port, under a name of its own that leads here."""
        host = request.headers.get("Host")
        if host not in (f"{HOST}:{self._port}", f"localhost:{self._port}"):
            raise web.HTTPForbidden(text="This is not the app's own address.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="The app answers only its own page.")
        if not secrets.compare_digest(request.query.get("token", "").encode(errors="replace"), self._token.encode()):
            raise web.HTTPForbidden(text="Open the whole URL that `fasthp app` printed, with its token.")
        response = await handler(request)
        for name, value in {} if response.prepared else _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    async def _page(self, _: web.Request) -> web.Response:
        start = {"state": describe(self._session), "memory": self._session.memory}
        menus = {"models": MODELS, "presets": PRESETS, "precisions": PRECISIONS}
        page = page_template("fasthp.app").render(token=self._token, start=start, version=__version__, **menus)
        return web.Response(text=page, content_type="text/html")

    async def _asset(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in _ASSETS:
            raise web.HTTPNotFound
        kind = "text/css" if name.endswith(".css") else "text/javascript"
        return web.Response(text=asset(name, _ASSETS[name]), content_type=kind)

    async def _saved(self, request: web.Request) -> web.StreamResponse:
        """Hand over a file that this app saved. A report opens in a sandbox, where it cannot use the token."""
        name = request.query.get("name", "")
        with suppress(InputError):
            if name in self._session.saved:
                sandbox = {"Content-Security-Policy": "sandbox allow-scripts"}
                return web.FileResponse(self._session.folder.readable(name), headers=sandbox)
        raise web.HTTPNotFound

    async def _states(self, request: web.Request) -> web.WebSocketResponse:
        """Send the state whenever it has changed."""
        socket, sent = web.WebSocketResponse(compress=False, timeout=0.5), ""
        await socket.prepare(request)
        self._sockets.add(socket)
        try:
            while not socket.closed:
                if (state := json.dumps(describe(self._session))) != sent:
                    await socket.send_str(sent := state)
                with suppress(TimeoutError):
                    await socket.receive(PUSH_SECONDS)
        except ConnectionError:  # the tab was closed
            pass
        finally:
            self._sockets.discard(socket)
        return socket

    async def _act(self, request: web.Request) -> web.Response:
        """A bad file or setting is an ordinary answer, which the page shows."""
        action, body = request.match_info["action"], await request.read()
        if action not in Session.ACTIONS:
            raise web.HTTPNotFound
        try:
            arguments = json.loads(body)
            reply = {"reply": await self._in(self._actions, lambda: getattr(self._session, action)(**arguments))}
        except Exception as error:
            reply = {"error": self._explain(error), "exists": isinstance(error, ExistsError)}
        return web.json_response(plain(reply) | {"state": describe(self._session)})

    async def _frame(self, request: web.Request) -> web.Response:
        """The body has the layers that have values, one after another. The header X-Frame tells all else."""
        offsets = await request.read()
        try:
            asked = json.loads(request.query["asked"])
            dots, wanted = Dots(**asked["dots"], offsets=offsets), Wanted(**asked["wanted"])
            for layer in wanted.layers:
                require_choice("layer", layer, LAYERS)
            frame = await self._in(self._frames, lambda: self._session.frame(asked["map"], asked["run"], dots, wanted))
        except Exception as error:
            return web.Response(headers={"X-Frame": json.dumps({"error": self._explain(error)[:500]})})
        if frame is None:
            return web.Response(headers={"X-Frame": json.dumps({"error": ""})})
        texts = {layer: shown for layer, shown in frame.layers.items() if isinstance(shown, str)}
        arrays = [shown for shown in frame.layers.values() if not isinstance(shown, str)]
        size = max((array.itemsize for array in arrays), default=4)
        header = plain({"texts": texts, "size": size, "scales": frame.scales, "labels": frame.labels})
        body = b"".join(array.astype(f"<f{size}", copy=False).data for array in arrays)
        return web.Response(body=body, headers={"X-Frame": json.dumps(header)})

    def _in(self, pool: ThreadPoolExecutor, work: Callable[[], Any]) -> Awaitable[Any]:
        def alone() -> Any:
            try:
                with explaining_memory_errors():
                    return work()
            finally:
                end_team()  # a second team, even an idle one, makes a fit's threads sleep between their jobs

        future = pool.submit(alone)
        self._work.add(future)
        future.add_done_callback(self._work.discard)
        return asyncio.wrap_future(future)

    def _explain(self, error: Exception) -> str:
        return explain(error).replace(f"{self._session.folder.root}/", "")


async def serve(session: Session, port: int, ready: Callable[[str], None]) -> bool:
    """Serve until Ctrl-C or SIGTERM, and return as `Server.close` does. `ready` is given the URL."""
    server, ending = Server(session), asyncio.Event()
    end_team()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, ending.set)
    try:
        ready(await server.start(port))
        await ending.wait()
    finally:
        ended = await server.close()
    return ended
