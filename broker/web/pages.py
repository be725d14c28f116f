"""The dashboard's static files and security headers."""

import re
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
# `mimetypes` depends on the system, and some map JavaScript to text/plain, which browsers refuse to execute.
_CONTENT_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


class Pages:
    """Serves the files of the static directory from memory."""

    def __init__(self) -> None:
        self._files = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}

    def serve_file(self, name: str, status: int = 200) -> web.Response:
        """Return the static file `name` with HTTP `status`. Raises HTTPNotFound for an unknown name."""
        if name not in self._files:
            raise web.HTTPNotFound
        content_type = _CONTENT_TYPES.get(PurePath(name).suffix, "text/plain")
        return web.Response(body=self._files[name], status=status, content_type=content_type, charset="utf-8")

    def serve_sign_in(self, status: int) -> web.Response:
        """Return the sign-in page with HTTP `status`.

        Every other file requires the token, so its style and script are inline, and allowed by their hashes.
        """
        inline_sources = re.findall(
            rb"<(?:script|style)>(.*?)</(?:script|style)>", self._files["sign-in.html"], re.DOTALL
        )
        hashes = " ".join(f"'sha256-{b64encode(sha256(text).digest()).decode()}'" for text in inline_sources)
        response = self.serve_file("sign-in.html", status)
        response.headers["Content-Security-Policy"] = HEADERS["Content-Security-Policy"].replace(
            "'self'", f"'self' {hashes}"
        )
        return response
