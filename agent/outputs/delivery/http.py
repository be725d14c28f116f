"""The agent's HTTP endpoint for its records. It runs in its own thread, so that clients can't block the agent."""

import asyncio
import logging
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from aiohttp import web

from cofit.agent.outputs.delivery.outbox import RETAINED_RECORDS, Outbox
from cofit.agent.outputs.records.streams import SERVED_STREAMS, convert_record_to_dict
from cofit.common.address import Address
from cofit.common.errors import InputError
from cofit.common.network.http import (
    HttpRunner,
    create_error_response,
    create_listener,
    create_unauthorized_response,
    describe_listen_error,
    format_base_url,
    has_bearer_token,
    has_trusted_host,
    resolve_socket_address,
)

TOKEN_VARIABLE = "COFIT_OUTPUT_TOKEN"

log = logging.getLogger(__name__)


class OutputEndpoint:
    """Serves the result of `get_latest` at /, and the records of `outbox` at /STREAM, on `address`."""

    def __init__(self, address: Address, name: str, outbox: Outbox, get_latest: Callable[[], dict[str, Any]]) -> None:
        self._outbox, self._get_latest = outbox, get_latest
        self._token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not (self._token or address.is_loopback):
            raise InputError(
                f"output.serve: {address.host} is not loopback, so anyone on the network could read the forecasts "
                f"of {name}; set {TOKEN_VARIABLE}"
            )
        try:
            listener = create_listener(resolve_socket_address(*address))
        except OSError as error:
            raise InputError(
                f"output.serve: {name} can't listen at {address.host}:{address.port}: "
                f"{describe_listen_error(error)}; choose another address"
            ) from None
        self.url = format_base_url(address.host, listener.getsockname()[1])
        self._stop_requested = Future[None]()
        self._thread = threading.Thread(target=asyncio.run, args=[self._run_server(listener)], daemon=True)
        self._thread.start()
        log.info("%s: outputs at %s", name, self.url)

    def close(self) -> None:
        self._stop_requested.set_result(None)
        self._thread.join(1.0)

    async def _run_server(self, listener: socket.socket) -> None:
        application = web.Application()
        application.router.add_get("/{stream:.*}", self._handle_request)
        async with HttpRunner(application, listener):
            await asyncio.wrap_future(self._stop_requested)

    async def _handle_request(self, request: web.Request) -> web.Response:
        """Authorize `request`, and return the latest values or the records after the serial in `?after`."""
        if self._token and not has_bearer_token(request, self._token):
            return create_unauthorized_response()
        if not self._token and not has_trusted_host(request, loopback_only=True):
            return create_error_response(403, f"use the host localhost or 127.0.0.1; others need {TOKEN_VARIABLE}")
        stream, after = request.match_info["stream"].rstrip("/"), request.query.get("after", "0")
        if not stream:
            return web.json_response(self._get_latest())
        if stream not in SERVED_STREAMS:
            return create_error_response(404, "the path must be /, /forecasts, /estimates or /alarms")
        if not (after.isdecimal() and len(after) < 19):
            return create_error_response(400, "`after` must be the serial of the last record received")
        serial = int(after) if "after" in request.query else self._outbox.last_serials[stream] - RETAINED_RECORDS
        records = self._outbox.read_records_after(stream, serial, RETAINED_RECORDS)
        return web.json_response([convert_record_to_dict(stream, record) for record in records])
