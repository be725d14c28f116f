"""Authorization of requests to the broker's HTTP interface."""

import hmac

from aiohttp import web

from cofit.common.network.http import (
    encode_secret,
    get_bearer_token,
    has_bearer_token,
    has_trusted_host,
    is_same_secret,
)

_READ_METHODS = ("GET", "HEAD")
_PUBLIC_PATHS = ("/healthz", "/api/join")  # other containers request these with the broker's service name as Host


class AccessPolicy:
    """Requires `token` for every change. Reads need `token` or the session cookie, unless `open_reads` is set."""

    def __init__(self, token: str | None, open_reads: bool) -> None:
        self._token = (token or "").strip()  # a token from a file may end in a newline, which is invalid in a header
        self._open_reads = open_reads
        # Browsers send a cookie to every port of a host, so the cookie permits only reads and is a hash of the token.
        key = encode_secret(self._token)
        self._cookie_value = hmac.new(key, b"read", "sha256").hexdigest()
        self._cookie_name = f"cofit-{hmac.new(key, b'name', 'sha256').hexdigest()[:8]}"

    def check_request(self, request: web.Request) -> tuple[int, str] | None:
        """Return the HTTP status and error message if `request` is denied, or None if it is allowed."""
        if has_bearer_token(request, self._token):
            return None
        if request.method in _READ_METHODS:
            if self._token and is_same_secret(request.cookies.get(self._cookie_name, ""), self._cookie_value):
                return None
            if self._open_reads:
                if request.path in _PUBLIC_PATHS or has_trusted_host(request, loopback_only=False):
                    return None
                return 403, "this host name needs the broker's token; send it, or use localhost or an IP address"
        if get_bearer_token(request):
            return 401, "that is not the broker's token"
        return 401, "this needs the broker's token, in the header `Authorization: Bearer TOKEN`"

    def set_session_cookie(self, response: web.StreamResponse) -> None:
        """Add the cookie that authorizes reads to `response`."""
        response.set_cookie(self._cookie_name, self._cookie_value, httponly=True, samesite="Lax")
