"""Readings at an http(s) URL: a table that is downloaded once, or an endpoint that is polled."""

import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit, urlunsplit
from urllib.request import Request, urlopen

from cofit.agent.sources.connectors.feed import MAX_MESSAGE_BYTES, Delivery, Feed, Inbox
from cofit.agent.sources.connectors.spec import SourceSpec
from cofit.agent.sources.formats.column_names import normalize_column_name
from cofit.agent.sources.formats.decoder import get_required_columns
from cofit.agent.sources.formats.files import TemporaryCopy
from cofit.agent.sources.formats.json_records import Record
from cofit.agent.sources.formats.lines import parse_payload
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError
from cofit.common.network.backoff import Backoff
from cofit.common.storage.checkpoint import Checkpointable

_REQUEST_TIMEOUT = 20.0  # seconds

log = logging.getLogger(__name__)


def format_url_label(url: str) -> str:
    """Validate `url`, and return it without its fragment and its query, which may contain a secret."""
    try:
        parts = urlsplit(url)
        if parts.port == 0 or not parts.hostname:
            raise ValueError("there is no host")
    except ValueError as error:
        raise InputError(f"{url.partition('?')[0]}: {error}; write it like https://host/path") from None
    if parts.username or parts.password:
        raise InputError(f"{parts.scheme}://...@{parts.hostname}: put credentials in COFIT_HTTP_AUTHORIZATION instead")
    return urlunsplit((parts.scheme, parts.netloc, parts.path, "", ""))


def _send_request(url: str, headers: dict[str, str]) -> Any:
    request = Request(url, headers={"User-Agent": "cofit", **headers})
    if authorization := os.environ.get("COFIT_HTTP_AUTHORIZATION"):
        request.add_unredirected_header("Authorization", authorization)
    try:
        return urlopen(request, timeout=_REQUEST_TIMEOUT)
    except HTTPError as error:
        error.close()
        raise


def _is_authorization_error(error: Exception) -> bool:
    return isinstance(error, HTTPError) and error.code in (401, 403)


@lru_cache(1)
def _download_cached(url: str, _minute: float) -> TemporaryCopy:
    """Download `url` at most once per `_minute`, so that the sites of one table share a copy."""
    return _download_file(url)


@contextmanager
def download_table(config: SourceConfig) -> Iterator[tuple[Path, str]]:
    """Provide the path of a temporary copy of `config.url`, and its label. With `config.where`, sites share a copy."""
    label = format_url_label(config.url)
    if fragment := config.url.partition("#")[2]:
        log.warning("%s: #%s is ignored without `poll`", label, fragment)
    copy = _download_cached(config.url, time.monotonic() // 60) if config.where else _download_file(config.url)
    yield copy.path, label


def _download_file(url: str) -> TemporaryCopy:
    """Download `url` to a temporary file, which is deleted when the returned object is garbage collected."""
    label = format_url_label(url)
    try:
        with _send_request(url, {}) as response:
            copy = TemporaryCopy(response)
            if getattr(response, "length", None):
                raise OSError("the download was truncated")
    except (OSError, HTTPException, ValueError) as error:
        setting = "COFIT_HTTP_AUTHORIZATION" if _is_authorization_error(error) else "the URL"
        raise InputError(f"{label}: {getattr(error, 'reason', error)}; check {setting}") from None
    return copy


class PollFeed(Feed, Checkpointable):
    """Requests a URL every `config.poll` seconds.

    Its position is the digest and ETag of the last response, so that timestamped readings are not delivered twice.
    """

    checkpoint_layout = ["_digest", "_etag"]
    resends_readings = True

    def __init__(self, spec: SourceSpec) -> None:
        assert spec.config.poll is not None
        self._url = spec.config.url
        self.label = format_url_label(self._url)
        self._config, self._columns, self._poll_interval = spec.config, spec.columns, spec.config.poll
        self._digest: bytes | None = None
        self._etag: str | None = None
        if spec.position:
            self.set_state(spec.position)

    def run(self, inbox: Inbox) -> None:
        backoff, next_poll_time = Backoff(self.label, inbox.closed), time.monotonic()
        while not inbox.closed.wait(max(0, next_poll_time - time.monotonic())):
            try:
                if delivery := self._poll_endpoint():
                    inbox.put(delivery)
            except (OSError, HTTPException, ValueError) as error:
                backoff.wait_after_failure(
                    f"{error}; check COFIT_HTTP_AUTHORIZATION" if _is_authorization_error(error) else error
                )
                retry_after = error.headers.get("Retry-After", "") if isinstance(error, HTTPError) else ""
                next_poll_time = time.monotonic() + (
                    min(int(retry_after), 3600) if retry_after.isdecimal() else min(self._poll_interval, 1.0)
                )
            else:
                backoff.record_success()
                next_poll_time = max(next_poll_time + self._poll_interval, time.monotonic())

    def _poll_endpoint(self) -> Delivery | None:
        """Request the URL and return its records, or None if a timestamped response is unchanged."""
        # Without timestamps, an identical response is a new reading with the same values.
        has_timestamps = bool(self._config.time)
        try:
            with _send_request(
                self._url, {"If-None-Match": self._etag} if has_timestamps and self._etag else {}
            ) as response:
                body, etag = response.read(MAX_MESSAGE_BYTES + 1), response.headers.get("ETag")
                if response.length:
                    raise ValueError(f"the response was truncated, or is longer than {MAX_MESSAGE_BYTES} bytes")
        except HTTPError as error:
            if error.code == 304:
                return None
            raise
        if len(body) > MAX_MESSAGE_BYTES:
            raise ValueError(f"the response is longer than {MAX_MESSAGE_BYTES} bytes")
        digest = hashlib.blake2b(body, digest_size=16).digest()
        if has_timestamps and digest == self._digest:
            return None
        path = urlsplit(self._url).fragment
        records = parse_payload(body, self._config, self._columns, path)
        if len(records) == 1 and (list_path := self._find_list_path(records[0])):
            raise ValueError(f"the readings are in a list; end the URL with #{path}{'.' * bool(path)}{list_path}")
        self._digest, self._etag = digest, etag
        return Delivery(records, self.get_state())

    def _find_list_path(self, record: Record) -> str | None:
        """Return the JSON path of a nested list with the required columns, if `record` itself has none of them."""
        required_columns = set(
            map(normalize_column_name, get_required_columns(self._config, self._columns)[: len(self._columns)])
        )
        if not required_columns.isdisjoint(map(normalize_column_name, record)):
            return None
        parts = (key.partition(".0.") for key in record)
        return next((path for path, _, name in parts if normalize_column_name(name) in required_columns), None)
