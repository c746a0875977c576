"""ASGI middleware for every kcotton server: authentication, host checks and request limits."""

import asyncio
import base64
import contextlib
import secrets
from functools import partial
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kcotton.utils.arguments import format_argument

# Each upload in progress is spooled to a temporary file, so this bounds the disk space.
MAX_CONCURRENT_UPLOADS = 16
UPLOAD_IDLE_TIMEOUT_SECONDS = 60
_LOCAL_NAMES = frozenset({"localhost", "127.0.0.1", "::1"})
_POLICY = "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"


class Guard:
    """Checks a request before any of its body is read.

    Args:
        app: The wrapped application.
        max_bytes: The maximum size of a request body.
        password: The HTTP Basic password. Any user name is accepted.
        allowed_hosts: The host names in addition to the loopback ones, or None for all.
    """

    def __init__(
        self,
        app: ASGIApp,
        max_bytes: int,
        password: str | None,
        allowed_hosts: frozenset[str] | None,
    ) -> None:
        self._app, self._max_bytes = app, max_bytes
        self._password, self._allowed_hosts = password, allowed_hosts
        self._upload_slots = asyncio.Semaphore(MAX_CONCURRENT_UPLOADS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["content-security-policy"] = _POLICY
            await send(message)

        error_response = None if scope["type"] == "lifespan" else self._check_request(scope)
        if error_response or scope.get("method") != "POST":
            await (error_response or self._app)(scope, receive, send_with_policy)
            return
        async with self._upload_slots:
            await self._app(scope, partial(_receive_with_timeout, receive), send_with_policy)

    def _check_request(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        if self._password and not secrets.compare_digest(
            _get_password(headers), self._password.encode()
        ):
            challenge = {"WWW-Authenticate": 'Basic realm="kcotton"'}
            return JSONResponse({"detail": "A valid password is required."}, 401, challenge)
        # Validate the Host header to prevent DNS rebinding.
        if (
            self._allowed_hosts is not None
            and _get_host_name(headers) not in self._allowed_hosts | _LOCAL_NAMES
        ):
            option = format_argument("allowed_hosts", "NAME")
            detail = f"The Host header is not an allowed host. Behind a proxy, add {option}."
            return JSONResponse({"detail": detail}, 400)
        # Reject cross-origin POST requests (CSRF), which browsers mark with Sec-Fetch-Site.
        if scope.get("method") == "POST" and headers.get("sec-fetch-site") in (
            "cross-site",
            "same-site",
        ):
            return JSONResponse({"detail": "Cross-origin POST requests are not allowed."}, 403)
        if "transfer-encoding" in headers:
            return JSONResponse({"detail": "The Content-Length header is required."}, 411)
        if int(headers.get("content-length", 0)) > self._max_bytes:
            detail = f"A request may be up to {self._max_bytes / 10**6:g} MB."
            return JSONResponse({"detail": detail}, 413)
        return None


async def _receive_with_timeout(receive: Receive) -> Message:
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(receive(), UPLOAD_IDLE_TIMEOUT_SECONDS)
    detail = f"The upload sent nothing for {UPLOAD_IDLE_TIMEOUT_SECONDS} seconds."
    raise HTTPException(408, detail, {"Connection": "close"})


def _get_host_name(headers: Headers) -> str | None:
    try:
        return urlsplit(f"//{headers.get('host', '')}").hostname
    except ValueError:
        return None


def _get_password(headers: Headers) -> bytes:
    _scheme, _, credentials = headers.get("authorization", "").partition(" ")
    try:
        _user, _, password = base64.b64decode(credentials).partition(b":")
    except ValueError:
        return b""
    return password
