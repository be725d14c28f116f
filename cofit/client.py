"""An HTTP client for a running broker."""

import json
import os
from http.client import HTTPException
from ipaddress import ip_address
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

from cofit.common.errors import InputError, RunError
from cofit.common.network.token import find_token

DEFAULT_URL = "http://127.0.0.1:8080"


class Client:
    """Calls the HTTP API at `url`. An invalid URL, name or token raises InputError; no response raises RunError.

    `token` defaults to the URL's `#token=` fragment, then COFIT_TOKEN, then the token file of a local broker.
    Proxy environment variables apply unless the broker is on loopback or `direct` is True.
    """

    def __init__(
        self, url: str = DEFAULT_URL, token: str | None = None, *, timeout: float = 10.0, direct: bool = False
    ) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.username is not None:
                raise ValueError(url)
            if " " in url or not url.isascii():
                raise ValueError(url)
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            raise InputError(f"{url!r} is not a broker's HTTP address; give one such as {DEFAULT_URL}") from None
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        self._token = token or unquote(parts.fragment.partition("token=")[2])
        self.host, self._is_local, self._timeout = parts.hostname, _is_loopback(parts.hostname), timeout
        self._opener = build_opener(_RedirectBlocker, ProxyHandler({} if self._is_local or direct else None))

    def state(self, *, wait: bool = False) -> dict[str, Any]:
        """Return /api/state: the current result, with each agent's `status` and `round`.

        With `wait`, the broker responds after one second, or as soon as the run ends.
        """
        return self._request_json("/api/state?wait" if wait else "/api/state", "agents")

    def evict(self, name: str, undo: bool = False) -> list[str]:
        """Exclude agent `name`'s rows from every estimate, or readmit them if `undo`. Return all evicted names."""
        return list(self._request_json("/api/evict", "evicted", {"name": name, "undo": undo})["evicted"])

    def fetch_socket_port(self) -> int:
        """Return the port of the broker's ZeroMQ socket, to which agents connect."""
        return int(self._request_json("/api/join", "port")["port"])

    def _request_json(self, path: str, required_key: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """GET `path`, or POST `body` to it, and return the JSON response, which must contain `required_key`."""
        request = Request(self.url + path, None if body is None else json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if token := self._find_token():
            request.add_header("Authorization", f"Bearer {token}")
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                content = _parse_json_object(response.read())
        except HTTPError as error:
            with error:
                raise self._translate_http_error(error, bool(token)) from None
        except (OSError, HTTPException) as error:
            cause = error.reason if isinstance(error, URLError) else error
            reason = getattr(cause, "strerror", None) or (cause if isinstance(cause, OSError) else "it is not HTTP")
            raise RunError(f"no broker responds at {self.url} ({reason}); start one, or check --broker") from None
        if required_key not in content:
            raise RunError(f"{self.url} responds, but is not a cofit broker; check --broker")
        return content

    def _find_token(self) -> str:
        # Not cached, because a restarted broker can have a new token. A token file is used only for loopback URLs.
        token = (
            self._token or (find_token(self._port) if self._is_local else os.environ.get("COFIT_TOKEN")) or ""
        ).strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("the token has characters that are invalid in an HTTP header; check COFIT_TOKEN")
        return token

    def _translate_http_error(self, error: HTTPError, has_token: bool) -> Exception:
        """Return an InputError for a rejected token or argument, and a RunError for any other HTTP status."""
        reason = _parse_json_object(error.read()).get("error")
        if error.code in (401, 403):
            problem = "refused the token" if has_token else "needs a token"
            return InputError(f"the broker at {self.url} {problem}; set COFIT_TOKEN to the broker's token")
        if error.code == 400 and reason:
            return InputError(reason)
        return RunError(f"{self.url} returned {error.code} {error.reason}; check that --broker names a cofit broker")


class _RedirectBlocker(HTTPRedirectHandler):
    """Rejects redirects, because urllib would forward the Authorization header to the new location."""

    def redirect_request(self, *arguments: Any, **options: Any) -> None:
        return None


def _parse_json_object(body: bytes) -> dict[str, Any]:
    try:
        content = json.loads(body)
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def _is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
