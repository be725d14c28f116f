"""The HTTP server and its routes. docs/operating.md describes them."""

import asyncio
import errno
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_json

from cofit.broker.core.document import build_state_document
from cofit.broker.core.effects import Notice
from cofit.broker.core.state_machine import Broker
from cofit.broker.web.access import AccessPolicy
from cofit.broker.web.events import EventLog
from cofit.broker.web.history import History
from cofit.broker.web.metrics import build_registry
from cofit.broker.web.pages import HEADERS, Pages
from cofit.broker.web.view import build_view
from cofit.common.config.network_file import AgentName
from cofit.common.errors import InputError
from cofit.common.network.http import (
    HttpRunner,
    create_listener,
    describe_listen_error,
    format_base_url,
    resolve_socket_address,
)

SAMPLE_INTERVAL = 0.5
LONG_POLL_TIMEOUT = 1.0
MAX_BODY_BYTES = 4096
_MAX_SAMPLING_CPU_FRACTION = 0.005  # of one core; a large network is therefore sampled less often


class _AgentRequest(BaseModel):
    """The body of a request that names one agent."""

    model_config = ConfigDict(extra="forbid", strict=True)

    name: AgentName


class _EvictionRequest(_AgentRequest):
    """The body of POST /api/evict."""

    undo: bool = False


class WebServer:
    """Serves the dashboard, the JSON API and the Prometheus metrics of `broker`."""

    def __init__(
        self,
        broker: Broker,
        *,
        evict: Callable[[str, bool], None],
        control: Callable[[str, str], None] | None = None,
        zmq_port: int,
        dropped: Mapping[str, int],
        token: str | None,
        open_reads: bool,
    ) -> None:
        """`evict(name, undo)` evicts an agent, and `control(action, name)` kills or restarts its process.

        Both may raise InputError, which becomes a 400 response.
        """
        self._broker, self._set_evicted, self._control_process, self._zmq_port = broker, evict, control, zmq_port
        self._access, self._pages = AccessPolicy(token, open_reads), Pages()
        self._history, self._events = History(), EventLog()
        self._registry = build_registry(broker, dropped, self._events.counts)
        self._final_sample_ready = asyncio.Event()
        self._sampling_task: asyncio.Task[None] | None = None
        self._runner: HttpRunner | None = None

    async def start(self, host: str, port: int) -> str:
        """Listen on `host` and `port`, and return the dashboard's URL. Port 0 selects a free port."""
        try:
            listener = create_listener(await asyncio.to_thread(resolve_socket_address, host, port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                hint = "choose another --port (0 picks a free one)"
            else:
                hint = "give --host an address of this machine"
            reason = describe_listen_error(error)
            raise InputError(f"can't serve HTTP on port {port} of {host}: {reason}; {hint}") from None
        self._runner = HttpRunner(self._create_application(), listener)
        await self._runner.start()
        self._sampling_task = asyncio.create_task(self._sample_history())
        return format_base_url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), listener.getsockname()[1])

    def record_notice(self, notice: Notice) -> None:
        """Add `notice` to the event log, and complete pending long polls if the run has finished."""
        self._events.add_notice(notice, time.time())
        if self._broker.progress.finished:
            self._release_long_polls()

    async def close(self) -> None:
        """Complete pending long polls, stop sampling, and close all connections. Further calls do nothing."""
        if self._sampling_task and self._runner:
            self._release_long_polls()
            self._sampling_task.cancel()
            await asyncio.wait([self._sampling_task])
            self._sampling_task = None
            await self._runner.close()

    def _release_long_polls(self) -> None:
        """Record a final history sample and wake the requests in `_wait_for_long_poll`."""
        self._history.record_sample(self._broker)
        self._final_sample_ready.set()
        self._final_sample_ready = asyncio.Event()

    async def _wait_for_long_poll(self, request: web.Request) -> None:
        """Delay a request with `?wait`, so that a polling client receives the final state before the broker exits."""
        if "wait" in request.query:
            with suppress(TimeoutError):
                async with asyncio.timeout(LONG_POLL_TIMEOUT):
                    await self._final_sample_ready.wait()

    async def _sample_history(self) -> None:
        while True:
            start_cpu_time = time.thread_time()
            self._history.record_sample(self._broker)
            await asyncio.sleep(
                max(SAMPLE_INTERVAL, (time.thread_time() - start_cpu_time) / _MAX_SAMPLING_CPU_FRACTION)
            )

    def _create_application(self) -> web.Application:
        application = web.Application(middlewares=[self._authorize_request], client_max_size=MAX_BODY_BYTES)
        application.add_routes(
            [
                web.get("/", self._serve_file),
                web.get("/static/{name}", self._serve_file),
                web.get("/healthz", self._serve_health),
                web.get("/metrics", self._serve_metrics),
                web.get("/api/state", self._serve_state),
                web.get("/api/view", self._serve_view),
                web.get("/api/join", self._serve_join),
                web.post("/api/session", self._create_session),
                web.post("/api/evict", self._handle_eviction),
            ]
        )
        if self._control_process:
            application.router.add_post("/api/{action:kill|restart}", self._handle_process_command)
        return application

    @web.middleware
    async def _authorize_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Apply the access policy, convert client errors to JSON responses, and add the security headers."""
        response: web.StreamResponse
        if denial := self._access.check_request(request):
            status, reason = denial
            response = (
                self._pages.serve_sign_in(status)
                if request.path == "/"
                else _create_json_response({"error": reason}, status)
            )
            response.headers["WWW-Authenticate"] = 'Bearer realm="cofit"'
        else:
            try:
                response = await handler(request)
            except InputError as error:
                response = _create_json_response({"error": str(error)}, 400)
            except web.HTTPClientError as error:
                response = _create_json_response({"error": error.text}, error.status)
        for name, value in HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    async def _serve_file(self, request: web.Request) -> web.Response:
        return self._pages.serve_file(request.match_info.get("name", "index.html"))

    async def _serve_health(self, request: web.Request) -> web.Response:
        return _create_json_response({"status": "ok"})

    async def _serve_metrics(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._registry), headers={"Content-Type": content_type})

    async def _serve_state(self, request: web.Request) -> web.Response:
        await self._wait_for_long_poll(request)
        return _create_json_response(build_state_document(self._broker))

    async def _serve_view(self, request: web.Request) -> web.Response:
        await self._wait_for_long_poll(request)
        selected_agent, output = request.query.get("agent", ""), request.query.get("output", "")
        view = build_view(self._broker, self._history, self._events, selected_agent, output)
        return _create_json_response(view | {"controls": self._control_process is not None})

    async def _serve_join(self, request: web.Request) -> web.Response:
        return _create_json_response({"port": self._zmq_port})

    async def _create_session(self, request: web.Request) -> web.Response:
        response = _create_json_response({})
        self._access.set_session_cookie(response)
        return response

    async def _handle_eviction(self, request: web.Request) -> web.Response:
        body = await _parse_body(request, _EvictionRequest)
        self._set_evicted(body.name, body.undo)
        return _create_json_response({"evicted": sorted(self._broker.evictions.names)})

    async def _handle_process_command(self, request: web.Request) -> web.Response:
        assert self._control_process is not None
        name = (await _parse_body(request, _AgentRequest)).name
        if name not in self._broker.config.agents:
            raise InputError(f"{name!r} is not one of the agents that the demo started")
        self._control_process(request.match_info["action"], name)
        return _create_json_response({})


async def _parse_body[Body: BaseModel](request: web.Request, schema: type[Body]) -> Body:
    """Validate the JSON body of `request` against `schema`, or raise InputError with the first error."""
    try:
        return schema.model_validate_json(await request.read())
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "the body"
        raise InputError(f'{location}: {first_error["msg"]}; send JSON such as {{"name": "agent-1"}}') from None


def _create_json_response(content: Any, status: int = 200) -> web.Response:
    return web.Response(body=to_json(content, inf_nan_mode="strings"), status=status, content_type="application/json")
