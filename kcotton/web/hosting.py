"""Serves an ASGI app on a port, wrapped in `Guard`."""

import asyncio
import ipaddress
import logging
import mimetypes
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import uvicorn
from fastapi import FastAPI, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp

from kcotton.utils.arguments import format_argument
from kcotton.utils.errors import KcottonError
from kcotton.utils.progress import console, log_info
from kcotton.web.guard import Guard

MAX_CONNECTIONS = 256
SHUTDOWN_TIMEOUT_SECONDS = 2
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".html": "text/html"}
# Easy to type on a phone, with no lookalike characters. 12 of them hold 59 bits.
_PASSWORD_ALPHABET, _PASSWORD_LENGTH = "abcdefghjkmnpqrstuvwxyz23456789", 12


@dataclass(frozen=True)
class Address:
    """The address to listen on, and the access restrictions."""

    host: str
    port: int
    password: str | None = None
    allowed_hosts: Sequence[str] = ()
    """Names that a proxy on this machine passes on."""


def create_app() -> FastAPI:
    """Create an app with no routes, which converts a `KcottonError` to a 400 response."""
    # On Windows, mimetypes reads the registry, where .js may be text/plain. Browsers refuse that.
    for suffix, media_type in _MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    app = FastAPI(docs_url=None, redoc_url=None, openapi_url=None)

    @app.exception_handler(KcottonError)
    def handle_error(_request: Request, error: KcottonError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 400)

    return app


def host_app(build_app: Callable[[], ASGIApp], address: Address, max_bytes: int) -> None:
    """Serve until interrupted. The port is bound first, since building the app may be slow."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        raise KcottonError(
            f"Cannot listen on {address.host}, port {address.port}: {error.strerror}. "
            f"Choose another with {format_argument('port')}."
        ) from None
    with listener:
        is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        server = create_server(build_app(), address, max_bytes, is_loopback)
        log_info(f"Serving on http://{address.host}:{address.port} (Ctrl+C stops)")
        server.run([listener])


def create_server(
    app: ASGIApp, address: Address, max_bytes: int, is_loopback: bool
) -> uvicorn.Server:
    """Return a server for `app` wrapped in `Guard`.

    A password is generated if `address` has none and the server is remotely reachable.
    """
    password = address.password
    if not password and (address.allowed_hosts or not is_loopback):
        password = "".join(secrets.choice(_PASSWORD_ALPHABET) for _ in range(_PASSWORD_LENGTH))
        option = format_argument("password")
        # Bypasses the logger: it must appear at any log level, and stay out of log files.
        console.print(f"Password: {password} (with any user name; {option} sets your own)")
    allowed_hosts = (
        frozenset(name.lower() for name in address.allowed_hosts) if is_loopback else None
    )
    config = uvicorn.Config(
        Guard(app, max_bytes, password, allowed_hosts),
        # uvicorn's own logging configuration would close every existing handler in the process.
        log_config=None,
        log_level="error",
        limit_concurrency=MAX_CONNECTIONS,
        # By default, shutdown waits indefinitely for an unfinished upload.
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    logging.getLogger("uvicorn.error").addFilter(_is_not_cancellation)
    return uvicorn.Server(config)


def _is_not_cancellation(record: logging.LogRecord) -> bool:
    """Return False if `record` is the traceback of a request cancelled at shutdown."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
